name: compile
_target_: tinydiffusion.engines.compiled.Compiled
attention: sdpa
cuda_graphs: true
keep_freed_memory: true
