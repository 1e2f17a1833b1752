# Core ML. The provider chooses its compute units.
name: coreml
_target_: tinydiffusion.engines.coreml.CoreMl
attention: auto          # split_einsum on ane and gpu_ane, else sdpa
