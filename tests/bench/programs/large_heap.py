"""Prints the processor time of a look at a heap of 400,000 objects, and of the cycle collector on the same."""

import gc
import time

import gpumemtrace
import torch


class Example:
    def __init__(self, number):
        self.tokens, self.labels, self.source = [number], [number], {"spans": []}


def seconds(work):
    began = time.thread_time()
    work()
    return time.thread_time() - began


shards = [[Example(number) for number in range(1000)] for _ in range(80)]
outputs = [torch.empty(1024) for _ in range(1000)]
gc.garbage.append(torch.empty(1024))  # out of the variables' reach, so that the whole heap is searched
print(seconds(gpumemtrace.look), seconds(gc.collect))
