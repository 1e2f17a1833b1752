name: sd_turbo
hub_id: stabilityai/sd-turbo
resolution: 512
steps: 1
guidance: 0.0
