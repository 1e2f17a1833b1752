name: sd35_medium
hub_id: stabilityai/stable-diffusion-3.5-medium
resolution: 1024
steps: 50
guidance: 5.0
