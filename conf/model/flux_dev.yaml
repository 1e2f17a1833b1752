name: flux_dev
hub_id: black-forest-labs/FLUX.1-dev
resolution: 1024
steps: 50
guidance: 3.5
