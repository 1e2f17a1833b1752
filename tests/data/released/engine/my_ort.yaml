name: ort
_target_: tinydiffusion.engines.ort.Ort
io_binding: true
fusions: true
cuda_graphs: false
tunable_ops: true
calibration_prompts: 4
