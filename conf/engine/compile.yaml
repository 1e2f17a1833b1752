# torch.compile with frozen weights and channels-last tensors.
name: compile
_target_: tinydiffusion.engines.compiled.Compiled
attention: sdpa          # or plain, sliced, xformers, triton
cuda_graphs: true        # on cuda and rocm
keep_freed_memory: true
