name: diffusers
_target_: tinydiffusion.engines.stock.Stock
attention: sdpa
