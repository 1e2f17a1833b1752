# TensorRT 10 or 11.
name: trt
_target_: tinydiffusion.engines.trt.Trt
cuda_graphs: true
dynamic: false           # true builds one plan for every size and batch within these limits:
min_size: 256
max_size: 1024
max_batch: 4
