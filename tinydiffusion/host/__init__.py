"""The machine: its CPU, GPUs, allocator and cache."""
