name: flux_schnell
hub_id: black-forest-labs/FLUX.1-schnell
resolution: 1024
steps: 4
guidance: 0.0
