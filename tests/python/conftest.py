"""The Python module, its kernel and its pytest plugin, on the simulated card.

`cargo test --test python` runs these on the checkout, and .ci/run on the installed wheel. Both put the simulated
driver and PyTorch in the environment.
"""

import subprocess
import sys
import textwrap

import pytest


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TMPDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("GPUSIM_MEMORY", "2G")


@pytest.fixture
def script(tmp_path):
    """Runs a program that must succeed, and returns what it printed."""

    def run(source, *options, recorded=True):
        from gpumemtrace import _program

        (tmp_path / "job.py").write_text("import gpumemtrace, torch\nMIB = 1 << 20\n" + textwrap.dedent(source))
        recorder = [_program.path(), "run", "--quiet", *options, "--"] if recorded else []
        done = subprocess.run([*recorder, sys.executable, "job.py"], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
