# @package _global_
# The grid of a published TensorRT table for the A100. Add engine= and model=.
steps: 25
scheduler:
  accelerated: ${among:${scheduler.name},dpms,lmsd}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      height: 512,768,1024
      lpw: false,true
      scheduler: dpms,lmsd,euler_a
