"""Tells the preloaded library of each block that CuPy's memory pool hands out and takes back.

It runs in any Python that uses CUDA, perhaps while CuPy is half imported, and more than once.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def find_hook_class() -> "Any":
    for name in ("cupy.cuda.memory_hook", "cupy"):
        names = getattr(sys.modules.get(name), "__dict__", {})
        if found := names.get("MemoryHook") or getattr(names.get("cuda"), "MemoryHook", None):
            return found
    return None


def install() -> None:
    if not (hook_class := find_hook_class()):
        return
    import contextlib
    import ctypes
    import threading

    # PyDLL keeps the interpreter's lock, so that recording adds no thread switches.
    library = ctypes.PyDLL(None)
    if not hasattr(library, "gpumemtrace_block_allocated"):
        return
    allocated, freed = library.gpumemtrace_block_allocated, library.gpumemtrace_block_freed
    allocated.argtypes = [ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64]
    freed.argtypes = [ctypes.c_int, ctypes.c_uint64]

    class Hook(hook_class):  # type: ignore[misc,valid-type]
        name = "gpumemtrace"

        def alloc_preprocess(self, **_: int) -> None:
            library.gpumemtrace_cupy_growing()

        def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            allocated(device_id, mem_ptr, mem_size)

        def free_preprocess(self, device_id: int, mem_ptr: int, **_: int) -> None:
            freed(device_id, mem_ptr)

    # This thread may have one of that name already.
    with contextlib.suppress(KeyError):
        Hook().__enter__()

    # CuPy keeps its hooks for each thread, so every new thread needs its own.
    thread_class: Any = threading.Thread
    run_thread = thread_class._bootstrap_inner

    def run_thread_with_hook(thread: threading.Thread) -> None:
        Hook().__enter__()
        run_thread(thread)

    if not hasattr(thread_class, "_gpumemtrace_hooks_cupy"):
        thread_class._bootstrap_inner, thread_class._gpumemtrace_hooks_cupy = run_thread_with_hook, True


install()
