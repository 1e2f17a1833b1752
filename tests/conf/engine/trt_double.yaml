name: trt_double
_target_: fake_tensorrt.RtxOnCpu
cuda_graphs: true
dynamic: false
min_size: 256
max_size: 1024
max_batch: 4
architecture: ampere_and_later  # or one of sm75, sm80, sm86, sm89, sm120, sm121
