name: openvino
_target_: tinydiffusion.engines.openvino.OpenVino
calibration_prompts: 4
