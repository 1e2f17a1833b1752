name: fused
_target_: tinydiffusion.engines.fused.Fused
winograd_mb: 4096
cuda_graphs: true
keep_freed_memory: true
