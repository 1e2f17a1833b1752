# One cell to a job, and one job to a node. It needs the `slurm` extra.
# For one cell to a GPU instead, add:
#   hydra.launcher.gpus_per_node=1 '~hydra.launcher.additional_parameters.exclusive'
defaults:
  - submitit_slurm

timeout_min: 240
array_parallelism: 64
additional_parameters:
  exclusive: true        # a neighbour on the node would spoil the timings
