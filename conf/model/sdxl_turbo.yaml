name: sdxl_turbo
hub_id: stabilityai/sdxl-turbo
resolution: 512
steps: 1
guidance: 0.0
