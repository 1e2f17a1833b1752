# @package _global_
# A short comparison of the engines at full size, with no download.
defaults:
  - override /model: sd21

weights: random
height: 512
steps: 2
warmup: 1
runs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine: diffusers,torch,compile,ort
