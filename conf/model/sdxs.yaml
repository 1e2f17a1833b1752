name: sdxs
hub_id: IDKiro/sdxs-512-dreamshaper
resolution: 512
steps: 1
guidance: 0.0
