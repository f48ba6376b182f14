//! A file that is made to exhaust the reader is refused while the reader is still small.

mod common;

use common::{gpumemtrace, repository, succeed};
use std::process::Command;

/// Writes the file, has the program refuse it, and prints the program's peak in MiB and its words.
const SCRIPT: &str = r#"
import gzip, os, sys
program, trace, path, parts, packed = sys.argv[1:]
trace, entry = open(trace, "rb").read(), b"}(\x8c\x06action\x8c\x05alloc\x8c\x04sizeK\x01u"
with open(path, "wb") as file:
    for part, count in eval(parts):
        file.write((gzip.compress(part) if packed == "true" else part) * count)
# A child's peak starts at that of its parent, which must therefore be small.
measure = """import os, sys
print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss >> 10)"""
os.execv(sys.executable, [sys.executable, "-c", "import os; os.dup2(1, 2)\n" + measure, program, "report", path])
"#;

#[test]
fn hostile_files_are_refused_in_little_memory() {
    const BLOATED: &str = "far more memory";
    let folder = tempfile::tempdir().unwrap();
    for (parts, is_packed, expected) in [
        (r"(trace, 1), (bytes(1 << 20), 1000), (os.urandom(2 << 20), 1)", true, "unpacks to more"),
        (r"(b'\x80\x04', 1), (bytes(1 << 20), 1000), (os.urandom(2 << 20), 1)", true, "damaged"),
        (r"(b'\x80\x04B\0\0\0\x40', 1), (bytes(1 << 20), 1024), (b'.', 1)", true, BLOATED),
        (r"(b'\x80\x04V', 1), (b'a' * (1 << 20), 1024)", true, BLOATED),
        (r"(b'\x80\x04]', 1), (b']a' * (1 << 20), 31), (b'.', 1)", true, BLOATED),
        (r"(b'\x80\x04]', 1), (b'(' + b'}' * 999 + b'e', 31000), (b'.', 1)", false, BLOATED),
        (r"(b'\x80\x04]', 1), (b'(' + entry * 40000 + b'e', 50), (b'.', 1)", true, "gunzip"),
        (r"(b'\x80\x04]', 1), (b'(' + entry * 1000 + b'e', 500)", false, "cut off"),
        (
            r"[(b'\x80\x04N', 1)] + [(b'r' + (at << 10).to_bytes(4, 'little'), 1) for at in range(60000)]",
            false,
            BLOATED,
        ),
    ] {
        let mut python = Command::new("python3");
        python.args(["-c", SCRIPT]).arg(gpumemtrace().get_program());
        python.arg(repository().join("fixtures/traces/format-1.gmt"));
        let said =
            succeed(python.arg(folder.path().join("file")).arg(parts).arg(is_packed.to_string()));
        let peak_mib: u64 = said.lines().last().unwrap().parse().unwrap();
        assert!(said.contains(expected) && peak_mib < 64, "{parts}: {said}");
    }
}
