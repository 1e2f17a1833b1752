# @package _global_
# engine=fused against every other engine that a CPU has, each at its best settings.
weights: random
precision: fp32
height: 512
steps: 2
warmup: 1
runs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: sd15,sd21_base
      provider: cpu
      scheduler: ddim
      engine: glob(*,exclude=[coreml,mixed,optimum,trt*])
