# Our own kernels: C++ on a CPU, Triton on a GPU.
name: fused
_target_: tinydiffusion.engines.fused.Fused
winograd_mb: 4096        # the memory that Winograd's larger weights may add, on a CPU
cuda_graphs: true        # on cuda and rocm
keep_freed_memory: true
