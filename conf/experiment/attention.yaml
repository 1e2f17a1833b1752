# @package _global_
# The attention blocks of one UNet call, alone, under each of torch's attention choices.
defaults:
  - override /model: sd15

part: attention
weights: random
warmup: 1
runs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine.attention: sdpa,plain,sliced,xformers,triton
