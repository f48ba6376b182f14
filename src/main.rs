//! The `gpumemtrace` program.

fn main() -> std::process::ExitCode {
    gpumemtrace_viewer::cli::main()
}
