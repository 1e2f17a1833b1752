name: trt_rtx
_target_: tinydiffusion.engines.trt.TrtRtx
cuda_graphs: true
dynamic: false
min_size: 256
max_size: 1024
max_batch: 4
architecture: ampere_and_later
