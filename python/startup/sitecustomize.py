"""Runs at the start of each Python under `gpumemtrace run`, which puts this folder on PYTHONPATH.

It waits for CuPy to be imported, then steps aside for the sitecustomize that it hides.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FOLDER = os.path.dirname(__file__)


class CupyWatcher:
    """An import finder that leaves the finding to the others, and acts once CuPy has loaded."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name != "cupy":
            return None
        # A finder before this one has had its turn, and might ask this one again.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    follow_with_hook(spec.loader)
                return spec
        return None


def follow_with_hook(loader: "Any") -> None:
    load = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        load(module)
        if module.__name__ != "cupy":
            return
        try:
            from importlib.machinery import PathFinder
            from importlib.util import module_from_spec

            spec: Any = PathFinder.find_spec("gpumemtrace_cupy", [FOLDER])
            spec.loader.exec_module(module_from_spec(spec))
        except Exception as error:  # noqa: BLE001 - the program must not fail on our account
            print(f"gpumemtrace: CuPy's arrays will not be shown: {error!r}", file=sys.stderr)

    loader.exec_module = exec_module


def run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


sys.meta_path.insert(0, CupyWatcher())
run_hidden_sitecustomize()
