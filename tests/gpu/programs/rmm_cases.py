"""Jobs in 1 GiB of RMM's memory, with a known answer: rmm_cases.py pool|arena JOB."""

import json
import os
import sys

import rmm

MIB = 1 << 20


def steps(keeps):
    table, kept = rmm.DeviceBuffer(size=200 * MIB), []  # site: table
    for number in range(300):
        scratch = rmm.DeviceBuffer(size=(20 + number % 7) * MIB)
        kept.append(rmm.DeviceBuffer(size=8 * MIB))  # site: leak
        del scratch, kept[: 0 if keeps else -1]
    return table


def healthy():
    steps(keeps=False)


def leak():
    steps(keeps=True)


def peak():
    table = rmm.DeviceBuffer(size=700 * MIB)  # site: peak
    return table, rmm.DeviceBuffer(size=500 * MIB)


def under_cupy():
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(rmm_cupy_allocator).malloc)
    for _ in range(3):
        cupy.empty(100 * MIB, cupy.uint8)
    return [cupy.empty(10 * MIB, cupy.uint8) for _ in range(2)]


def under_torch():
    import torch
    from rmm.allocators.torch import rmm_torch_allocator

    pool = torch.cuda.MemPool(rmm_torch_allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        for _ in range(3):
            torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        for _ in range(2):
            torch.empty(10 * MIB, dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    driver = rmm.mr.CudaMemoryResource()
    if sys.argv[1] == "arena":
        resource = rmm.mr.ArenaMemoryResource(driver, 1024 * MIB)
    else:
        resource = rmm.mr.PoolMemoryResource(driver, 1024 * MIB, 1024 * MIB)
    counted = rmm.mr.StatisticsResourceAdaptor(resource)
    rmm.mr.set_current_device_resource(counted)
    try:
        globals()[sys.argv[2]]()
    finally:
        counts = counted.allocation_counts
        figures = {"num_allocs": counts.total_count, "peak_bytes_in_use": counts.peak_bytes}
        print("FIGURES", json.dumps({"pid": os.getpid(), **figures}))
