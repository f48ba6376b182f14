"""Reads a snapshot with PyTorch's own code, and checks what its viewer in the browser relies on."""

import pickle
import pickletools
import sys
from pathlib import Path

import torch_memory_viz as viz

BROWSER_OPCODES = {
    *("PROTO", "STOP", "MARK", "EMPTY_LIST", "APPENDS", "EMPTY_DICT", "SETITEMS", "TUPLE2"),
    *("BININT", "LONG1", "BINUNICODE", "NEWTRUE", "NEWFALSE", "LONG_BINPUT", "LONG_BINGET"),
}


def pages(address, size):
    return set(range(address >> 20, (address + size + (1 << 20) - 1) >> 20))


def play_backwards(snapshot):
    """Every block must lie in a segment at every step, and nothing may be left at the start."""
    held = set().union(*(pages(segment["address"], segment["total_size"]) for segment in snapshot["segments"]))
    tiles = (block for segment in snapshot["segments"] for block in segment["blocks"])
    blocks = {block["address"]: block["requested_size"] for block in tiles if block["state"] != "inactive"}
    for entry in reversed(snapshot["device_traces"][0]):
        action = entry["action"]
        if action == "alloc":
            assert blocks.pop(entry["addr"]) == entry["size"], entry
        elif action == "free_completed":
            blocks[entry["addr"]] = entry["size"]
        elif action in ("segment_alloc", "segment_map"):
            held -= pages(entry["addr"], entry["size"])
        elif action in ("segment_free", "segment_unmap"):
            held |= pages(entry["addr"], entry["size"])
        if action.startswith("segment"):
            assert all(pages(*block) <= held for block in blocks.items()), entry
    assert not held and not blocks


data = Path(sys.argv[1]).read_bytes()
assert {opcode.name for opcode, _, _ in pickletools.genops(data)} <= BROWSER_OPCODES
snapshot = pickle.loads(data)
play_backwards(snapshot)
print(viz.segsum(snapshot), viz.trace(snapshot), viz.memory(snapshot, format_flamegraph=str), sep="\n")
