"""The pytest plugin's entry point. Without `--gpumemtrace` it only makes its markers known."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator

import pytest

from . import _program
from ._errors import Error, NotRecordedError
from ._library import is_recorded

_RESTARTED = "GPUMEMTRACE_PYTEST_RESTARTED"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumemtrace")
    group.addoption(
        "--gpumemtrace", action="store_true", help="record the GPU memory of each test, and enforce its markers"
    )
    group.addoption(
        "--gpumemtrace-top", type=int, default=10, metavar="N", help="how many tests each list shows; 0 for all"
    )


# As the outermost wrapper this comes before output is captured, and before a conftest.py can use CUDA.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    was_restarted = os.environ.pop(_RESTARTED, None) is not None
    if getattr(early_config.known_args_namespace, "gpumemtrace", False) and not is_recorded():
        # A program that calls `pytest.main` must not be run twice.
        if was_restarted or list(early_config.invocation_params.args) != sys.argv[1:]:
            raise pytest.UsageError("--gpumemtrace: start this program with `gpumemtrace run -- python ...`")
        _restart_recorded()
    yield


def _restart_recorded() -> None:
    """A library can be preloaded only when a process starts."""
    try:
        program = _program.path()
    except Error as error:
        raise pytest.UsageError(str(error)) from None
    start = ["-m", "pytest"] if sys.argv[0].endswith("__main__.py") else sys.argv[:1]
    arguments = getattr(sys, "orig_argv", ["", *start, *sys.argv[1:]])[1:]
    folder = os.environ.get("GPUMEMTRACE_OUTPUT") or tempfile.mkdtemp(prefix="gpumemtrace-pytest-")
    command = [program, "run", "--quiet", f"--output={folder}", "--", sys.executable, *arguments]
    os.execve(program, command, {**os.environ, _RESTARTED: "1"})


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "limit_gpu_memory(size): with --gpumemtrace, fail if the test's peak is more than size over its start",
        "limit_gpu_leaks(size=0): with --gpumemtrace, fail if the test leaves more than size of GPU memory behind",
    ):
        config.addinivalue_line("markers", marker)
    if config.getoption("gpumemtrace"):
        from ._pytest_session import MeasuredSession

        if not is_recorded():
            raise pytest.UsageError(str(NotRecordedError()))
        config.pluginmanager.register(MeasuredSession(config))
