name: z_image_turbo
hub_id: Tongyi-MAI/Z-Image-Turbo
resolution: 1024
steps: 8
guidance: 0.0
