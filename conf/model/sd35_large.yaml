name: sd35_large
hub_id: stabilityai/stable-diffusion-3.5-large
resolution: 1024
steps: 40
guidance: 4.5
