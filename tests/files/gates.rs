//! No gate passes, and no figure stands, for what the trace does not show.

use crate::common::{example, preload, record, record_any, simulated, succeed};
use crate::support::{Desk, fixture};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const BLIND: &str = "cannot vouch";

fn put(desk: &Desk, name: &str, command: &mut Command) {
    std::fs::copy(record_any(command).path(), desk.at(name)).unwrap();
}

/// One healthy training run: whole, cut off, and with a byte changed.
fn training() -> Desk {
    let (desk, mut bytes) = (Desk::new(), fixture("remedies/gpt2-batch-2.gmt"));
    let middle = bytes.len() / 2;
    desk.write("whole.gmt", &bytes);
    desk.write("cut.gmt", &bytes[..bytes.len() - 1]);
    bytes[middle] ^= 1;
    desk.write("damaged.gmt", bytes);
    desk
}

#[test]
fn a_cut_or_damaged_trace_passes_no_gate() {
    let desk = training();
    desk.succeed("diff whole.gmt whole.gmt --fail-on peak>+1%");
    desk.succeed("report whole.gmt --fail-on oom,peak>70G");
    desk.assert_refused("report whole.gmt --fail-on leak", "had 3 steps");
    for name in ["cut.gmt", "damaged.gmt"] {
        desk.assert_refused(&format!("diff whole.gmt {name} --fail-on peak>+70G"), BLIND);
        desk.assert_refused(&format!("diff {name} whole.gmt --fail-on peak>+70G"), BLIND);
        desk.assert_refused(&format!("report {name} --fail-on peak>70G"), BLIND);
    }
}

#[test]
fn a_cut_or_damaged_trace_gives_no_figure_as_certain() {
    let desk = training();
    assert_eq!(desk.json("fit whole.gmt --batch 2")["lower_bound"], false);
    let is_bound = |name: &str| {
        desk.json(&format!("simulate {name}"))["processes"][0]["devices"][0]["lower_bound"] == true
    };
    assert!(!is_bound("whole.gmt"));
    for name in ["cut.gmt", "damaged.gmt"] {
        desk.assert_refused(&format!("fit {name} --batch 2"), "incomplete");
        assert!(is_bound(name));
        assert!(!desk.succeed(&format!("simulate {name}")).out.contains(" yes "));
        for command in ["diff whole.gmt", "snapshot", "export -f folded", "report --remedies"] {
            let said = desk.succeed(&format!("{command} {name}"));
            assert!(said.errors.contains("incomplete"), "{command}: {said:#?}");
        }
    }
}

#[test]
fn damage_behind_a_summary_is_found() {
    let desk = Desk::new();
    put(&desk, "long.gmt", example("long_run").arg("700000"));
    desk.succeed("report long.gmt --fail-on bad-free");
    let mut bytes = desk.read("long.gmt");
    let early = bytes.len() / 4;
    bytes[early] ^= 1;
    desk.write("damaged.gmt", bytes);
    desk.assert_refused("diff long.gmt damaged.gmt --at end --fail-on peak>+1%", "incomplete");
}

#[test]
fn stale_does_not_pass_where_uses_could_not_be_seen() {
    let desk = Desk::new();
    put(&desk, "off", example("uses").env("GPUMEMTRACE_USES", "off"));
    put(&desk, "old-driver", example("uses").env("GPUSIM_DRIVER_VERSION", "12030"));
    put(&desk, "opaque-graph", example("uses").arg("opaque"));
    desk.write("snapshot", fixture("snapshots/healthy.pickle"));
    for name in ["off", "old-driver", "opaque-graph", "snapshot"] {
        desk.assert_refused(&format!("report {name} --fail-on stale"), BLIND);
        desk.succeed(&format!("report {name} --fail-on leak,oom"));
    }
}

#[test]
fn each_blind_spot_stops_the_gates_that_it_hides_something_from() {
    let desk = Desk::new();
    desk.write("pool", fixture("verdicts/h200/whole_card_jax.gmt"));
    desk.write("killed", fixture("traces/format-1-killed.gmt"));
    desk.write("failed", fixture("traces/fine_tuning.gmt"));
    desk.write("whole.pickle", fixture("snapshots/healthy.pickle"));
    let mut variants = example("variants");
    put(&desk, "unhooked", variants.env("GPUSIM_DRIVER_VERSION", "14000").args(["14000", "0"]));
    let script = "import pickle
snapshot = pickle.load(open('whole.pickle', 'rb'))
for name, kept in ('late', 500), ('moment', 0):
    snapshot['device_traces'][0] = snapshot['device_traces'][0][::-1][:kept][::-1]
    pickle.dump(snapshot, open(name, 'wb'))";
    succeed(Command::new("python3").args(["-c", script]).current_dir(&desk.0));
    for (name, blind, seen) in [
        ("pool", "leak oom late-free", "peak>1T"),
        ("killed", "unfreed", "peak>1T"),
        ("failed", "peak>1T", "leak"),
        ("unhooked", "leak oom peak>1T", ""),
        ("whole.pickle", "unfreed", "leak,oom,peak>1T"),
        ("late", "oom peak>1T", ""),
        ("moment", "leak oom peak>1T", ""),
    ] {
        for gate in blind.split(' ') {
            desk.assert_refused(&format!("report {name} --fail-on {gate}"), BLIND);
        }
        if !seen.is_empty() {
            desk.succeed(&format!("report {name} --fail-on {seen}"));
        }
    }
    // The run that failed needed more than it got, so only a fall from it is certain.
    desk.assert_refused("diff whole.pickle failed --fail-on peak>+1T", BLIND);
    desk.succeed("diff failed whole.pickle --fail-on peak>+1M");
    desk.assert_refused("diff pool pool --fail-on peak>+1M", BLIND);
    desk.succeed("diff moment moment --at end --fail-on peak>+1M");
}

#[test]
fn a_run_that_is_not_over_passes_no_gate_and_gives_a_lower_bound() {
    let desk = Desk::new();
    let mut python = simulated("python3");
    python.args(["-uc", "import torch; kept = torch.empty(1 << 20); print(); input()"]);
    preload(&mut python, desk.0.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = python.spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    desk.assert_refused("report --fail-on oom", "still running");
    let is_bound = || desk.json("simulate")["processes"][0]["devices"][0]["lower_bound"] == true;
    assert!(is_bound());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(is_bound());
}

#[test]
fn the_peak_of_a_program_with_only_managed_memory_is_that_memory() {
    let desk = Desk::new();
    let script = "import ctypes as c
cuda, context = c.CDLL('libcuda.so.1'), c.c_void_p()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAllocManaged(c.byref(c.c_void_p()), c.c_size_t(64 << 20), 1)";
    std::fs::copy(record(simulated("python3").args(["-c", script])).path(), desk.at("a")).unwrap();
    assert_eq!(desk.run("report a --fail-on peak>32M").status, 1);
}
