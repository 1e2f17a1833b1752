# @package _global_
# engine=fused against stock diffusers and torch's own engines, on an NVIDIA GPU.
defaults:
  - override /model: sd15
  - override /provider: cuda
  - override /scheduler: euler

weights: random
precision: fp16
height: 512
steps: 50
warmup: 3
runs: 10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: diffusers,torch,compile,fused
      scheduler.accelerated: false,true
