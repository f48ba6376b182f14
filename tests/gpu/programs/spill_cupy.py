"""CuPy steps of which one needs more than the card has left, after an idle block that must go first."""

import json
import os

import cupy
from ballast import leave_free

GIB = 1 << 30
cupy.cuda.runtime.free(0)
leave_free(5 * GIB // 2)
cupy.empty(3 * GIB // 2, cupy.uint8)
sums = []
for step in range(40):
    parts = [cupy.full((GIB if step == 10 else GIB // 4) // 4, index, cupy.int32) for index in range(3)]
    sums.append(sum(int(part.sum()) for part in parts))
    del parts
print("FIGURES", json.dumps({"pid": os.getpid(), "result": sums}))
