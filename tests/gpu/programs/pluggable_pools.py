"""PyTorch's tensors in a pool that another allocator feeds: pluggable_pools.py LIBRARY sleep|managed."""

import ctypes
import sys

import torch

MIB = 1 << 20
path, job = sys.argv[1:]
allocator = torch.cuda.memory.CUDAPluggableAllocator(path, f"{job}_allocate", f"{job}_free")
pool = torch.cuda.MemPool(allocator.allocator())
with torch.cuda.use_mem_pool(pool):
    weights = [torch.ones(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(4)]  # site: weights
torch.cuda.synchronize()

for _ in range(12 if job == "sleep" else 0):
    ctypes.CDLL(path).fall_asleep()
    torch.ones(200 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    ctypes.CDLL(path).wake_up()
    weights[0].fill_(1)
    torch.cuda.synchronize()
del weights
