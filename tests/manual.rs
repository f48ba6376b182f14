//! The completions and the man page are read by bash and man.

mod common;

use common::*;
use std::process::Command;

#[test]
fn bash_completes_commands_and_their_values() {
    let script = succeed(gpumemtrace().args(["completions", "bash"]));
    let complete = |words: &str, current: &str, previous: &str| {
        let ask = format!(
            "{script}\nCOMP_WORDS=(gpumemtrace {words} {current}); \
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))\n\
             _gpumemtrace gpumemtrace {current} {previous}; echo ${{COMPREPLY[*]}}"
        );
        succeed(Command::new("bash").args(["-c", &ask]))
    };
    assert_eq!(complete("", "exp", "gpumemtrace"), "export\n");
    assert_eq!(complete("export --format", "pp", "--format"), "pprof\n");
}

#[test]
fn the_man_page_has_every_command_with_its_options_and_examples() {
    if !have(Command::new("man").arg("--version")) {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, succeed(gpumemtrace().arg("man"))).unwrap();
    let output = Command::new("man").args(["--warnings", "-l"]).arg(file.path()).output().unwrap();
    assert_eq!(text(&output.stderr), "");
    let page = text(&output.stdout);
    for expected in ["\nRUN\n", "\nREPORT\n", "--max-size", "gpumemtrace export -o memory.svg"] {
        assert!(page.contains(expected), "{expected} is not in {page}");
    }
}
