name: trt
_target_: tinydiffusion.engines.trt.Trt
cuda_graphs: true
dynamic: false
min_size: 256
max_size: 1024
max_batch: 4
