# @package _global_
# One UNet call on each engine, on the CPU and on an NVIDIA GPU. A pair that cannot run says why.
defaults:
  - override /model: sd15

part: unet
weights: random
warmup: 1
runs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: glob(*,exclude=[coreml,mixed,optimum])
      provider: cpu,cuda
