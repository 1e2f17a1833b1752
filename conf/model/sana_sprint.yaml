name: sana_sprint
hub_id: Efficient-Large-Model/Sana_Sprint_0.6B_1024px_diffusers
resolution: 1024
steps: 2
guidance: 4.5
