# An engine for each stage, each with its default keys. `tinydiffusion tune` picks them.
name: mixed
_target_: tinydiffusion.engines.mixed.Mixed
clip: torch              # every text encoder
unet: torch              # the denoiser, with any ControlNet or refiner
vae: torch               # both ways, and the safety checker
keep_freed_memory: true
