# Eager PyTorch in our own loop.
name: torch
_target_: tinydiffusion.engines.eager.Eager
attention: sdpa          # or plain, sliced, xformers, triton
keep_freed_memory: true  # glibc reuses freed blocks instead of faulting in new pages
