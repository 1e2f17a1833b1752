name: mixed
_target_: tinydiffusion.engines.mixed.Mixed
clip: torch
unet: torch
vae: torch
keep_freed_memory: true
