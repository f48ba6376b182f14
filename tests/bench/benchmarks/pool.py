"""The pool on a real GPU, beside the driver, cudaMallocAsync and RMM. Recording is off."""

import importlib.util
import json
from pathlib import Path

from bench import GPU, MIB, PROGRAMS, benchmark, interleaved, show, show_target

PAIRS = 20_000


def build(bench, name, flags=()):
    program = bench.folder / name
    bench.run(["nvcc", "-O2", "-std=c++20", "-arch=native", PROGRAMS / f"{name}.cu", *flags, "-o", program])
    return program


def rmm_flags():
    """For the librmm wheel and the logger that it needs."""
    flags = ["-DWITH_RMM", "-lrmm", "-lrapids_logger"]
    for package in ("librmm", "rapids_logger"):
        home = Path(importlib.util.find_spec(package).origin).parent
        flags += [f"-I{home}/include", f"-I{home}/include/rapids", f"-L{home}/lib64", f"-Xlinker=-rpath={home}/lib64"]
    return flags


def figures(bench, command, env, results):
    """What a run printed. Its result must be that of the runs before it."""
    run = json.loads(bench.run(command, env).stdout)
    results.add(run["result"])
    if len(results) > 1:
        raise RuntimeError(f"the result differs under {env}")
    return run


@benchmark(GPU, "nvcc", "librmm")
def mix(bench):
    """an allocate-and-free pair, log-uniform from 256 B to 32 MiB, 1,000 blocks live"""
    program, results, runs = build(bench, "pool_mix", [*rmm_flags(), "-lnvidia-ml"]), set(), {}
    contenders = {"cudaMalloc": ("malloc", {}), "cudaMallocAsync": ("async", {}), "RMM's pool": ("rmm", {})}
    for mode in ("on", "vmm"):
        contenders |= {f"{mode}, {free}": ("malloc", bench.pool(mode, free)) for free in ("wait", "deferred")}
    for name, (allocator, env) in contenders.items():
        runs[name] = figures(bench, [program, allocator, PAIRS], env, results)
        show(name, f"{runs[name]['time']:.3f} us", f"peak {runs[name]['peak_bytes'] // MIB:,} MiB")
    runs["an idle synchronisation"] = json.loads(bench.run([program, "sync", PAIRS]).stdout)
    show("an idle synchronisation", f"{runs['an idle synchronisation']['time']:.3f} us")
    for figure, ours, peer, target in (
        ("time", "vmm, wait", "an idle synchronisation", 1.1),
        ("time", "vmm, wait", "cudaMallocAsync", 1 / 2),
        ("time", "vmm, wait", "RMM's pool", 1 / 3),
        ("time", "vmm, deferred", "RMM's pool", 1 / 10),
        ("peak_bytes", "vmm, wait", "cudaMalloc", 1.15),
        ("peak_bytes", "vmm, deferred", "cudaMalloc", 1.15),
    ):
        ratio = runs[ours][figure] / runs[peer][figure]
        show_target(f"{figure}: {ours} over {peer}", ratio, at_most=target, form="{:.3f}")


@benchmark(GPU, "nvcc")
def thrust_sort(bench):
    """a Thrust loop that fills, sorts and reduces 1 to 7 MiB, with static cudart"""
    program, results = build(bench, "pool_sort"), set()
    setups = {"unpooled": ([], {}), "on, wait": ([], bench.pool("on")), "rewritten to allocate once": (["once"], {})}
    turns = {
        name: lambda words=words, env=env: figures(bench, [program, *words], env, results)["time"]
        for name, (words, env) in setups.items()
    }
    times = interleaved(3, turns)
    for name, time in times.items():
        show(name, f"{time:.1f} us", "a round")
    show_target("times faster", times["unpooled"] / times["on, wait"], at_least=3)
