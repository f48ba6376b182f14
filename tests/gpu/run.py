#!/usr/bin/env python3
"""Checks gpumemtrace on a real GPU. Every file in checks/ adds its checks; harness.py says how."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CHECKS, ROOT, Job, Skipped, Tools


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only the checks whose names contain one of these")
    parser.add_argument("--gpumemtrace", type=Path, default=ROOT / "target/release/gpumemtrace", metavar="PATH")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save each check's traces, reports and logs here")
    parser.add_argument(
        "--simulated", action="store_true", help="rehearse the checks that the simulated driver can run"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many checks run at once")
    return parser.parse_args()


def discover(arguments):
    for path in sorted((Path(__file__).parent / "checks").glob("*.py")):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    return [
        check
        for check in CHECKS
        if any(word in check.name for word in arguments.filters or [""])
        and (check.simulated or not arguments.simulated)
    ]


def prepare(arguments, scratch):
    gpumemtrace = arguments.gpumemtrace.resolve()
    if not gpumemtrace.is_file():
        sys.exit(f"{gpumemtrace} does not exist: run `cargo build --release`, or give --gpumemtrace")
    library = Path(subprocess.check_output([gpumemtrace, "lib-path"], text=True).strip())
    fixtures, simulated_driver = scratch / "fixtures", scratch / "simulated-driver"
    subprocess.run(["make", "-s", f"-j{arguments.jobs}", "-C", ROOT / "fixtures", f"OUT={fixtures}"], check=True)
    simulated_driver.mkdir()
    # With the simulated driver out of their run path, the examples load the real one.
    (shutil.copy if arguments.simulated else shutil.move)(fixtures / "lib/libcuda.so.1", simulated_driver)
    return Tools(gpumemtrace, library, fixtures, simulated_driver)


def is_installed(name):
    return shutil.which(name) or importlib.util.find_spec(name)


def perform(check, tools, folder):
    started, outcome, detail = time.monotonic(), "passed", ""
    if missing := [name for name in check.needs if not is_installed(name)]:
        outcome, detail = "skipped", f"needs {', '.join(missing)}"
    else:
        try:
            check.run(Job(tools, folder, check.seconds))
        except Skipped as reason:
            outcome, detail = "skipped", str(reason)
        except Exception as error:  # noqa: BLE001 - one broken check must not hide the others
            outcome = "failed"
            detail = str(error) if isinstance(error, AssertionError) and str(error) else traceback.format_exc(-3)
    lines = [f"{outcome:8}{check.name} ({time.monotonic() - started:.1f} s)", *detail.strip().splitlines()]
    print("\n        ".join(lines) + "\n", end="", flush=True)
    return outcome


def keep(folder, destination):
    """Saves all but the compiled programs."""

    def programs(parent, names):
        return [name for name in names if Path(parent, name).is_file() and os.access(Path(parent, name), os.X_OK)]

    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(folder, destination, ignore=programs)


def main():
    arguments = parse_arguments()
    checks = discover(arguments)
    if not checks:
        sys.exit("no check matches")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="gpumemtrace-gpu-") as name:
        scratch = Path(name)
        tools = prepare(arguments, scratch)

        def run(check):
            outcome = perform(check, tools, scratch / check.name)
            if arguments.keep and outcome != "skipped":
                keep(scratch / check.name, arguments.keep / check.name)
            return outcome

        shared = sorted((check for check in checks if not check.exclusive), key=lambda check: -check.seconds)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            outcomes = Counter(pool.map(run, [check for check in shared if not check.takes_turns]))
            outcomes.update(pool.map(run, [check for check in shared if check.takes_turns]))
        outcomes.update(run(check) for check in checks if check.exclusive)
    skipped = f", {outcomes['skipped']} skipped" if outcomes["skipped"] else ""
    print(f"{outcomes['passed']} passed, {outcomes['failed']} failed{skipped}")
    return 0 if outcomes["passed"] and not outcomes["failed"] else 1


if __name__ == "__main__":
    sys.exit(main())
