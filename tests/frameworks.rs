//! What is seen inside the pools of frameworks other than PyTorch.

mod common;

use common::*;
use std::path::Path;
use std::process::Command;

/// `gpumemtrace run -- python3`, with the stand-in for CuPy and `folder` on Python's path.
fn run_python(folder: &Path) -> Command {
    let mut command = gpumemtrace();
    command.envs(simulated("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    let path = [folder.to_owned(), repository().join("fixtures/cupy/site-packages")];
    command.env("PYTHONPATH", std::env::join_paths(path).unwrap());
    command.args(["run", "--quiet", "-o"]).arg(folder).args(["--", "python3"]);
    command
}

#[test]
fn cupy_arrays_show_as_blocks_with_the_users_line() {
    const SCRIPT: &str = "fixtures/examples/cupy_arrays.py";
    let folder = tempfile::tempdir().unwrap();
    succeed(run_python(folder.path()).arg(repository().join(SCRIPT)));
    let report = report(folder.path());
    let blocks = &report["processes"][0]["memory"]["tensor"];
    assert_eq!(blocks["allocations"], 2);
    assert_eq!(blocks["peak_bytes"], 8 * MIB + 1024);
    let line_in = |stack: &serde_json::Value| {
        let is_ours = |frame: &&serde_json::Value| {
            frame["file"].as_str().is_some_and(|file| file.ends_with(SCRIPT))
        };
        stack.as_array().unwrap().iter().find(is_ours).unwrap()["line"].as_u64()
    };
    assert_eq!(report["top_sites"][0]["bytes"], 8 * MIB);
    assert_eq!(line_in(&report["top_sites"][0]["stack"]), Some(line_of(SCRIPT, "site: kept")));
    assert_eq!(line_in(&report["ooms"][0]["stack"]), Some(line_of(SCRIPT, "site: refused")));
    let text = succeed(gpumemtrace().arg("report").arg(folder.path()));
    assert!(!text.contains("gpumemtrace_cupy") && !text.contains("PyTorch"), "{text}");
    assert!(text.contains("CuPy's idle cache") && !text.contains("Other failures"), "{text}");
}

#[test]
fn a_users_own_sitecustomize_still_runs_and_the_path_is_as_without_us() {
    let folder = tempfile::tempdir().unwrap();
    let own = folder.path().join("sitecustomize.py");
    let script = "import sitecustomize, sys; print(sitecustomize.__file__, sys.path[1])";
    std::fs::write(&own, "print('mine')").unwrap();
    let output = succeed(run_python(folder.path()).args(["-c", script]));
    assert_eq!(output, format!("mine\n{} {}\n", own.display(), folder.path().display()));

    std::fs::write(&own, "import a_missing_module").unwrap();
    let output = run_python(folder.path()).args(["-c", ""]).output().unwrap();
    assert!(text(&output.stderr).contains("a_missing_module"));

    std::fs::remove_file(&own).unwrap();
    assert_eq!(text(&run_python(folder.path()).args(["-c", ""]).output().unwrap().stderr), "");
}

/// The notes on a program whose one large allocation comes from a function in `file`.
fn notes_on(file: &str, function: &str, variables: &[(&str, &str)]) -> String {
    let script = format!(
        "import ctypes as c\n\
         source = '''def {function}(): c.CDLL('libcudart.so.13').cudaMalloc(\
         c.byref(c.c_void_p()), c.c_size_t(1 << 30))'''\n\
         exec(compile(source, '/env/site-packages/{file}', 'exec')); {function}()"
    );
    let recorded = record(simulated("python3").args(["-c", &script]).envs(variables.to_vec()));
    let notes = recorded.report()["processes"][0]["notices"].to_string();
    assert_eq!(recorded.report_text().contains("pool is seen"), notes != "[]");
    notes
}

#[test]
fn a_pool_seen_from_outside_gets_a_note_with_the_setting_that_opens_it() {
    for (file, variable, value) in [
        ("jax/_src/api.py", "XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
        ("tensorflow/python/ops.py", "TF_GPU_ALLOCATOR", "cuda_malloc_async"),
    ] {
        let notes = notes_on(file, "put", &[]);
        assert!(notes.contains("1.00 GiB") && notes.contains(&format!("{variable}={value}")));
        assert_eq!(notes_on(file, "put", &[(variable, value)]), "[]");
    }
    assert!(notes_on("rmm/rmm.py", "reinitialize", &[]).contains("pool_allocator=False"));
    assert!(notes_on("cupy/_creation/basic.py", "empty", &[]).contains("gpumemtrace run"));
    assert_eq!(notes_on("numba/cuda/api.py", "to_device", &[]), "[]");
}
