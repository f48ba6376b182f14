//! The preloaded library: hooks the CUDA driver and PyTorch.
