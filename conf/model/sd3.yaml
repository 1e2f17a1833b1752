name: sd3
hub_id: stabilityai/stable-diffusion-3-medium-diffusers
resolution: 1024
steps: 28
guidance: 7.0
