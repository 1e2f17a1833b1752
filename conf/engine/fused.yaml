# Our own kernels: C++ on a CPU, Triton on a GPU.
name: fused
_target_: tinydiffusion.engines.fused.Fused
winograd_mb: auto        # the most memory that Winograd's larger weights may add, on a CPU
memory_mb: auto          # a limit for the whole worker, on a CPU; auto: the memory that is free
cuda_graphs: true        # on cuda and rocm
keep_freed_memory: true
