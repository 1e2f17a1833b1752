# Optimum's ONNX Runtime pipeline: a second baseline. It needs an environment of its own.
name: optimum
_target_: tinydiffusion.engines.optimum.Optimum
python: ${oc.env:TINYDIFFUSION_OPTIMUM_PYTHON,null}
