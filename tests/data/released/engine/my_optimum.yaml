name: optimum
_target_: tinydiffusion.engines.optimum.Optimum
python: ${oc.env:TINYDIFFUSION_OPTIMUM_PYTHON,null}
