"""The agent that the preloaded library runs inside a Python program, to see what keeps its tensors."""
