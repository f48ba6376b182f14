import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest, torch
MIB = 1 << 20
CACHE = []

@pytest.fixture
def scratch():
    return [torch.empty(400 * MIB)]

def test_no_gpu():
    pass

def test_large():
    torch.empty(300 * MIB)

def test_leaves():
    CACHE.append(torch.empty(20 * MIB))

@pytest.mark.limit_gpu_memory("100 MiB")
def test_under_limit(scratch):
    torch.empty(100 * MIB)

@pytest.mark.limit_gpu_memory("100m")
def test_over_limit():
    torch.empty(120 * MIB)

@pytest.mark.limit_gpu_leaks
def test_fixtures_and_cycles_are_no_leak(scratch):
    cycle = [torch.empty(10 * MIB)]
    cycle.append(cycle)
    scratch.append(torch.empty(10 * MIB))

@pytest.mark.limit_gpu_leaks("1M")
def test_leak():
    CACHE.append(torch.empty(30 * MIB))

@pytest.mark.limit_gpu_leaks("40M")
def test_allowed_leak():
    CACHE.append(torch.empty(40 * MIB))

@pytest.mark.limit_gpu_memory("lots")
def test_bad_limit():
    pass

@pytest.mark.limit_gpu_leaks
def test_fails_by_itself():
    kept = torch.empty(50 * MIB)
    assert not kept
"""


def run_suite(*options, start=(sys.executable, "-m", "pytest")):
    Path("test_suite.py").write_text(SUITE)
    done = subprocess.run([*start, "--strict-markers", *options], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr, set(re.findall(r"^FAILED test_suite.py::(\w+)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("options", [(), ("-n", "2")])
def test_it_lists_the_tests_and_enforces_their_markers(options):
    output, failed = run_suite("--gpumemtrace", *options)
    assert failed == {"test_over_limit", "test_leak", "test_bad_limit", "test_fails_by_itself"}, output
    assert "4 failed, 6 passed" in output and "'lots' is no size" in output
    assert "rose by 120 MiB; the limit is 100 MiB" in output and "It left 30.0 MiB" in output
    peaks, left = output.split("= GPU memory =")[1].split("short test summary")[0].split("Left behind")
    rows = re.findall(r"([\d.]+) MiB +([\d.]+) \w+  test_suite.py::test_(\w+)", peaks)
    assert rows[:3] == [("300", "0", "large"), ("120", "0", "over_limit"), ("100", "0", "under_limit")]
    assert re.findall(r"([\d.]+) MiB  test_suite.py::test_(\w+)", left) == [
        ("40.0", "allowed_leak"),
        ("30.0", "leak"),
        ("20.0", "leaves"),
    ]
    assert left.count("kept by `test_suite.CACHE[*]`") == 3 and " via " not in left, left


def test_it_does_nothing_unless_asked():
    output, failed = run_suite()
    assert failed == {"test_fails_by_itself"} and "GPU memory" not in output
    assert not list(Path().rglob("*.gmt"))


def test_the_option_works_from_the_configuration_and_the_pytest_command():
    Path("pytest.ini").write_text("[pytest]\naddopts = --gpumemtrace --gpumemtrace-top=1\n")
    output, failed = run_suite("-k", "large or over", start=[Path(sys.executable).with_name("pytest")])
    assert failed == {"test_over_limit"} and "and 1 more" in output, output


def test_a_program_that_calls_pytest_is_not_run_twice():
    program = "import pytest; print('began'); pytest.main(['--gpumemtrace'])"
    output, _ = run_suite(start=[sys.executable, "-c", program])
    assert output.count("began") == 1 and "gpumemtrace run" in output
