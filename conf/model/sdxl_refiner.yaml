name: sdxl_refiner
hub_id: stabilityai/stable-diffusion-xl-refiner-1.0
resolution: 1024
steps: 50
guidance: 5.0
