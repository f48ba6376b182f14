"""What `--kernels time` costs, and how well it predicts."""

import fcntl
import os
import subprocess
import sys

from bench import CARD_PROGRAMS, GPU, PROGRAMS, ROOT, benchmark, show, show_target

STEPS = 12
MODELS = ("llama", "resnet", "unet", "bert", "vgg", "dit")
CHANGES = ("unfused", "layout", "no_tensor_cores")


def step_seconds(bench, jobs):
    """Each job is a model, its steps, the folder to time it into, and changes. None is timed until all are ready."""

    def start(model, steps, folder, *changes):
        env = {**bench.preload(folder), "GPUMEMTRACE_KERNELS": "time"} if folder else {}
        command = ["timeout", "500", sys.executable, PROGRAMS / "timed_models.py", model, str(steps), *changes]
        return subprocess.Popen(command, env=os.environ | CARD_PROGRAMS | env, stdout=subprocess.PIPE, text=True)

    with (ROOT / "tests/gpu/programs/turns.py").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        children = [start(*job) for job in jobs]
        for child in children:
            child.stdout.readline()
    return [float((child.communicate()[0].split() or ["nan"])[-1]) for child in children]


@benchmark(GPU, "torch", "transformers")
def cost(bench):
    """A Llama step within the sample and over a longer run, beside torch.profiler with stacks."""
    lengths = (2 * STEPS, 16 * STEPS)
    jobs = [("llama", 2 * STEPS, None), ("llama", 2 * STEPS, None, "profiled")]
    plain, profiled, *timed = step_seconds(bench, jobs + [("llama", it, f"{it}-steps") for it in lengths])
    show("step", f"{plain * 1e3:.1f} ms", f"torch.profiler adds {(profiled - plain) * 1e3:.1f} ms")
    for steps, seconds in zip(lengths, timed):
        show_target(f"added over {steps} steps / the profiler's", (seconds - plain) / (profiled - plain), at_most=0.5)
    report = bench.run([bench.gpumemtrace, "report", "--time", f"{lengths[-1]}-steps"])
    show_target("seconds for report --time", report.seconds, at_most=1)


@benchmark(GPU, "torch", "transformers", "torchvision", "diffusers")
def first_findings(bench):
    """The first finding of two Transformers models, two CNNs and two diffusion models, followed."""
    seconds = step_seconds(bench, [(it, STEPS, None) for it in MODELS] + [(it, STEPS, it) for it in MODELS])
    plain, findings = dict(zip(MODELS, seconds)), {}
    for model in MODELS:
        (time,) = (it["gpu_time"] for it in bench.processes(model))
        first = next(iter(time["findings"]), {"kind": "none"})
        step = (time["busy_seconds"] + time["idle_seconds"]) / time["steps"]
        show(model, f"{plain[model] * 1e3:.1f} ms", f"{step * 1e3:.1f} in the report, which finds {first['kind']}")
        if first["kind"] in CHANGES:
            findings[model] = first["kind"], first["saves_seconds"] / time["steps"]
        else:
            show("  that cannot be followed here", "MISSED")
    followed = step_seconds(bench, [(model, STEPS, None, kind) for model, (kind, _) in findings.items()])
    for (model, (kind, predicted)), seconds in zip(findings.items(), followed):
        measured = plain[model] - seconds
        show(f"{model}, {kind}: saved", f"{measured * 1e3:.1f} ms", f"predicted {predicted * 1e3:.1f}")
        show_target("  error of the prediction", abs(measured / predicted - 1), at_most=0.3)
