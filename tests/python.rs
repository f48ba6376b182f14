//! Runs tests/python on the module in this checkout.

mod common;

use common::*;
use std::path::Path;
use std::process::Command;

#[test]
fn the_module_the_kernel_and_the_pytest_plugin_work() {
    if !have(Command::new("python3").args(["-c", "import ipykernel, xdist"])) {
        return;
    }
    let programs = Path::new(env!("CARGO_BIN_EXE_gpumemtrace")).parent().unwrap();
    let mut pytest = simulated("python3");
    pytest.args(["-m", "pytest", "-p", "no:cacheprovider"]).arg(repository().join("tests/python"));
    pytest.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    pytest.env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
    // An installed module has an entry point for this.
    let output = pytest.env("PYTEST_PLUGINS", "gpumemtrace.pytest_plugin").output().unwrap();
    assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
}
