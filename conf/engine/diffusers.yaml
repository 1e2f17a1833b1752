# The stock pipeline as a user gets it: the baseline.
name: diffusers
_target_: tinydiffusion.engines.stock.Stock
attention: sdpa          # or plain, sliced, xformers, triton
