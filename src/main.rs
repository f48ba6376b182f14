//! The `gpumemtrace` program: the command line, with what build.rs made for it to embed.

mod calibrate;
mod probe;

use gpumemtrace_viewer::cli::{self, Bundle};

macro_rules! built {
    ($path:expr) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $path))
    };
}

macro_rules! demo_files {
    ($($built:literal),*; $($source:literal),*) => {&[
        $(($built, built!(concat!("demo/", $built))),)*
        $(($source, include_bytes!(concat!("../fixtures/", $source))),)*
    ]};
}

fn main() -> std::process::ExitCode {
    cli::main(&Bundle {
        library: built!("libgpumemtrace.so"),
        demo: demo_files![
            "bin/train",
            "lib/libcuda.so.1",
            "lib/libcudart.so.13",
            "lib/libsolver.so",
            "nvml/libnvidia-ml.so.1",
            "site-packages/torch/lib/libc10.so",
            "site-packages/torch/lib/libc10_cuda.so";
            "demo/train.c",
            "demo/solver.c"
        ],
        probe: probe::allocate_and_free,
        calibration_probe: calibrate::copy_every_kind,
    })
}
