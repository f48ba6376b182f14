//! NVTX and the Python module name a program's phases.

mod common;

use common::*;
use gpumemtrace_capture::Op;
use std::path::PathBuf;
use std::process::Command;

const NVTX_STORY: &str = "+setup -setup +löad +solve +step -löad -solve !done -step";

/// Each beginning (`+`), end (`-`) and mark (`!`) in the trace.
fn story(recorded: &Recorded) -> String {
    let (trace, mut open) = (recorded.trace(), Vec::new());
    let word = |sign, name| format!("{sign}{}", trace.dictionary().name(name).unwrap());
    let words = events(&trace).into_iter().filter_map(|event| match event.op {
        Op::PhaseBegin { name, key } => {
            open.push((key, name));
            Some(word('+', name))
        }
        Op::PhaseEnd { key } => {
            Some(word('-', open.remove(open.iter().rposition(|open| open.0 == key)?).1))
        }
        Op::Mark { name } => Some(word('!', name)),
        _ => None,
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Compiles a file of fixtures/nvtx against NVIDIA's own headers, if they are installed.
fn build(name: &str, flags: &[&str], folder: &tempfile::TempDir) -> Option<PathBuf> {
    let find = "import importlib.metadata as m; \
                print(*(f.locate().parents[1] for f in m.files('nvidia-nvtx') if f.name == 'nvToolsExt.h'))";
    let mut python = Command::new("python3");
    let headers = have(python.args(["-c", find])).then(|| succeed(&mut python))?;
    let (source, built) = (format!("fixtures/nvtx/{name}.c"), folder.path().join(name));
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-isystem", headers.trim()]).args(flags);
    succeed(cc.arg(repository().join(source)).arg("-ldl").arg("-o").arg(&built));
    Some(built)
}

fn python(script: &str) -> Command {
    let mut command = simulated("python3");
    command.args(["-c", script]);
    command
}

#[test]
fn nvtx_ranges_of_every_form_become_phases() {
    let folder = tempfile::tempdir().unwrap();
    let Some(program) = build("ranges", &[], &folder) else { return };
    let recorded = record(&mut simulated(&program));
    assert_eq!(story(&recorded), NVTX_STORY);
    assert_eq!(recorded.stdout(), succeed(&mut simulated(&program)));

    let without_cuda = record(simulated(&program).arg("no CUDA"));
    assert!(without_cuda.files().is_empty() && without_cuda.stderr().is_empty());
}

#[test]
fn another_nvtx_tool_still_gets_every_range() {
    let folder = tempfile::tempdir().unwrap();
    let Some(program) = build("ranges", &[], &folder) else { return };
    let tool = build("other_tool", &["-shared", "-fPIC"], &folder).unwrap();
    let mut command = simulated(program);
    let alone = succeed(command.env("NVTX_INJECTION64_PATH", tool));
    assert!(alone.contains("depth 7") && alone.contains("tool: ncclAllReduce in NCCL"), "{alone}");
    let recorded = record(&mut command);
    assert_eq!(recorded.stdout(), alone);
    assert_eq!(story(&recorded), NVTX_STORY);
}

#[test]
fn the_nvtx_package_for_python_names_phases() {
    if have(&mut python("import nvtx")) {
        let script =
            "import nvtx, torch\nwith nvtx.annotate('fit'): torch.empty(1); nvtx.mark('x')";
        assert_eq!(story(&record(&mut python(script))), "+fit !x -fit");
    }
}

#[test]
fn the_python_module_names_phases_and_does_nothing_without_the_library() {
    let script = "
import gpumemtrace, torch
@gpumemtrace.phase('eval')
def evaluate():
    gpumemtrace.mark('größe')
    raise KeyError
with gpumemtrace.phase('train'):
    torch.empty(1)
    for _ in range(2):
        try: evaluate()
        except KeyError: print('raised')";
    let recorded = record(&mut python(script));
    assert_eq!(story(&recorded), "+train +eval !größe -eval +eval !größe -eval -train");
    assert_eq!(succeed(&mut python(script)), "raised\nraised\n");
}

#[test]
fn endless_numbered_names_do_not_grow_the_dictionary() {
    let script = "import gpumemtrace, torch; torch.empty(1)\n\
                  for step in range(12000): gpumemtrace.mark(f'step {step}')";
    let story = story(&record(&mut python(script)));
    assert!(story.starts_with("!step 0 !step 1 ") && story.ends_with("!step # !step #"));
}

#[test]
fn the_environment_is_left_as_it_was() {
    assert!(!record(&mut Command::new("env")).stdout().contains("NVTX"));
}

#[test]
fn the_report_places_the_failure_and_the_peak_in_their_phase() {
    let recorded = record_any(example("phased_job.py").env("RANK", "1"));
    let report = recorded.report();
    assert_eq!(report["ooms"][0]["phase"], "eval > logits");
    let phases = report["processes"][0]["phases"].as_array().unwrap();
    let figures = |name: &str| {
        let phase = phases.iter().find(|phase| phase["name"] == name).unwrap();
        ["runs", "peak_bytes", "growth_bytes"].map(|key| phase[key].as_u64().unwrap())
    };
    assert_eq!(figures("setup"), [1, 28 * MIB, 28 * MIB]);
    assert_eq!(figures("step #"), [10, 64 * MIB, 0]);
    assert_eq!(figures("logits"), [1, 232 * MIB, 200 * MIB]);
    let text = recorded.report_text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(text.matches("in phase eval > logits").count(), 2, "{text}");
    assert!(text.contains("step #") && !text.contains('\x1b'), "{text}");
}
