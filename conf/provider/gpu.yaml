name: gpu
