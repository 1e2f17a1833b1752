name: coreml
_target_: tinydiffusion.engines.coreml.CoreMl
