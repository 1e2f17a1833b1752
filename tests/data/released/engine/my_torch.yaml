name: torch
_target_: tinydiffusion.engines.eager.Eager
attention: sdpa
keep_freed_memory: true
