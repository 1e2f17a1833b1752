name: flux2_klein
hub_id: black-forest-labs/FLUX.2-klein-4B
resolution: 1024
steps: 4
guidance: 1.0
