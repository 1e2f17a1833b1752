# Core ML. The provider chooses its compute units.
name: coreml
_target_: tinydiffusion.engines.coreml.CoreMl
