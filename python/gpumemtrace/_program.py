"""The `gpumemtrace` program, which reads the traces."""

from __future__ import annotations

import json
import os
import shutil
import site
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from ._errors import Error


def path() -> str:
    """The one that was installed with this module comes first, as its folder may not be in PATH."""
    beside_module = str(Path(__file__).parents[1] / "bin")
    folders = [beside_module, sysconfig.get_path("scripts"), f"{site.getuserbase()}/bin", *os.get_exec_path()]
    found = shutil.which("gpumemtrace", path=os.pathsep.join(folders))
    if found is None:
        raise Error("The `gpumemtrace` program is not in PATH. The wheel installs it, with this module.")
    return os.path.abspath(found)


def run(*arguments: str | os.PathLike[str]) -> bytes:
    done = subprocess.run([path(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        reason = done.stderr.decode(errors="replace").strip().removeprefix("gpumemtrace: ")
        raise Error(reason or f"`gpumemtrace` ended with status {done.returncode}")
    return done.stdout


def ask(question: str, *arguments: str | os.PathLike[str]) -> Any:
    return json.loads(run("python-query", question, "--", *arguments))
