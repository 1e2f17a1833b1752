name: sd15
hub_id: stable-diffusion-v1-5/stable-diffusion-v1-5
resolution: 512
steps: 50
guidance: 7.5
