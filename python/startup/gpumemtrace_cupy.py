"""Tells the preloaded library of each block that CuPy's memory pool hands out and takes back."""

import ctypes
import threading
from typing import Any


def install(cupy: Any) -> None:
    # PyDLL keeps the interpreter's lock, so that recording adds no thread switches.
    library = ctypes.PyDLL(None)
    if not hasattr(library, "gpumemtrace_block_allocated"):
        return
    allocated, freed = library.gpumemtrace_block_allocated, library.gpumemtrace_block_freed
    allocated.argtypes = [ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64]
    freed.argtypes = [ctypes.c_int, ctypes.c_uint64]

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "gpumemtrace"

        def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            allocated(device_id, mem_ptr, mem_size)

        def free_preprocess(self, device_id: int, mem_ptr: int, **_: int) -> None:
            freed(device_id, mem_ptr)

    Hook().__enter__()

    # CuPy keeps its hooks for each thread, so every new thread needs its own.
    thread_class: Any = threading.Thread
    run_thread = thread_class._bootstrap_inner

    def run_thread_with_hook(thread: threading.Thread) -> None:
        Hook().__enter__()
        run_thread(thread)

    thread_class._bootstrap_inner = run_thread_with_hook
