# ONNX Runtime on our own export of each stage.
name: ort
_target_: tinydiffusion.engines.ort.Ort
io_binding: true
fusions: true            # attention everywhere; on cuda and rocm, all the Stable Diffusion fusions
cuda_graphs: auto        # on cuda and tensorrt, for each stage that can be captured; or true, false
tunable_ops: true        # rocm
calibration_prompts: 4   # int8
