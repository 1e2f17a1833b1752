name: sdxl
hub_id: stabilityai/stable-diffusion-xl-base-1.0
resolution: 1024
steps: 50
guidance: 5.0
