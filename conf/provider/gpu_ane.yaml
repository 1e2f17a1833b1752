name: gpu_ane
