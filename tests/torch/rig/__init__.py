"""Runs real PyTorch jobs whose tensors lie on the simulated card. fixtures/README.md has an example."""

import contextlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .imports import installed_imports

MIB = 1 << 20
CONTEXT = 526 * MIB
AMPLE = 1 << 40
SCALE = 256
# A job that takes this long is taken to hang.
TIME_LIMIT = 600
IN_JOBS = Path(__file__).resolve().parent / "site-packages"


@dataclass
class Run:
    """A job that has ended. Its folder was its working directory, and has its traces."""

    gpumemtrace: Path
    folder: Path
    status: int

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def ran_out(self):
        """Whether an out-of-memory error ended it."""
        return self.status == 1 and re.search(r"^torch\.OutOfMemoryError: ", self.stderr, re.MULTILINE) is not None

    @property
    def trace(self):
        traces = list(self.folder.glob("*.gmt"))
        assert len(traces) == 1, f"{self.folder} has {len(traces)} traces:\n{self.stderr}"
        return traces[0]

    def command(self, *words):
        """Runs a command of gpumemtrace on the traces, whatever its exit status."""
        return subprocess.run([self.gpumemtrace, *words, self.folder], capture_output=True, text=True, check=False)

    def _report(self, *options):
        finished = self.command("report", *options)
        assert finished.returncode == 0, finished.stderr + self.stderr
        return finished.stdout

    @cached_property
    def text(self):
        return self._report()

    @cached_property
    def report(self):
        return json.loads(self._report("--json"))

    @property
    def peak(self):
        return self.report["processes"][0]["peak"]["bytes"]

    @property
    def failure(self):
        """The report's entry for the last failure that the job did not recover from, or None."""
        return next((failure for failure in reversed(self.report["ooms"]) if not failure["recovered"]), None)


class Rig(contextlib.ExitStack):
    """Use it in a `with`, whose end stops its servers. `fixtures` is the built simulation."""

    def __init__(self, gpumemtrace, fixtures, folder):
        super().__init__()
        self.gpumemtrace, self.fixtures, self.folder = gpumemtrace, fixtures, folder
        library = subprocess.check_output([gpumemtrace, "lib-path"], text=True).strip()
        self._preload = f"{library}:{fixtures / 'lib' / 'libc10_cuda_real_tensors.so'}"
        self._servers = {}

    def preloading(self, *libraries):
        """The environment in which a job also loads these libraries of the simulation, in this order."""
        return {"LD_PRELOAD": ":".join([self._preload, *(str(self.fixtures / "lib" / name) for name in libraries)])}

    def script(self, source, name="train.py"):
        """Writes a script, and returns its path."""
        path = Path(tempfile.mkdtemp(prefix="script-", dir=self.folder)) / name
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def run(self, job, *arguments, card=AMPLE, env=None, scale=SCALE):
        """Runs a job in a fork of a process that has imported its packages, and no others.

        The job is a script's path, a module-level function, or a path and the name of a function in it. `card` is in
        bytes, and includes the CONTEXT. A tensor of 512 bytes or more takes `scale` times its size there.
        """
        if callable(job):
            job = inspect.getfile(job), job.__name__
        path, function = job if isinstance(job, tuple) else (job, None)
        path = Path(path).resolve()
        folder, env = self._prepare(function or path.stem, card, env, scale)
        imports = installed_imports(path, function)
        server = self._server(frozenset(module.split(".")[0] for module, _ in imports))
        request = {"argv": [path, *arguments], "function": function, "imports": imports, "folder": folder, "env": env}
        request["argv"] = list(map(str, request["argv"]))
        print(json.dumps(request, default=str), file=server.stdin, flush=True)
        pid = server.stdout.readline()
        assert pid, (self.folder / "servers.log").read_text()
        with _watched(int(pid)):
            return Run(self.gpumemtrace, folder, int(server.stdout.readline()))

    def run_fresh(self, *command, card=AMPLE, env=None, scale=SCALE):
        """Runs a command, such as `sys.executable, script`. Each Python that it starts is on the card, from cold."""
        folder, env = self._prepare("fresh", card, env, scale)
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            words = list(map(str, command))
            child = subprocess.Popen(words, cwd=folder, env=self._environment(env), start_new_session=True, **streams)
        with _watched(child.pid):
            return Run(self.gpumemtrace, folder, child.wait())

    def _prepare(self, name, card, env, scale):
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-{card // MIB}M-", dir=self.folder))
        variables = {"GPUMEMTRACE_OUTPUT": folder, "GPUSIM_MEMORY": card, "RIG_SCALE": scale, **(env or {})}
        return folder, {name: str(value) for name, value in variables.items()}

    def _environment(self, variables):
        path = os.pathsep.join(filter(None, [str(IN_JOBS), variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]))
        fixed = {"LD_PRELOAD": self._preload, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        return {**os.environ, **fixed, **variables, "PYTHONPATH": path}

    def _server(self, packages):
        if packages not in self._servers:
            with (self.folder / "servers.log").open("a") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
                command = [sys.executable, IN_JOBS / "job_server.py"]
                server = subprocess.Popen(command, cwd=self.folder, env=self._environment({}), **pipes)
            self._servers[packages] = self.enter_context(server)
            self.callback(server.kill)
        return self._servers[packages]


@contextlib.contextmanager
def _watched(group):
    """Ends a job's processes if they hang, or if we are interrupted."""

    def kill():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    timer = threading.Timer(TIME_LIMIT, kill)
    timer.start()
    try:
        yield
    except BaseException:
        kill()
        raise
    finally:
        timer.cancel()
