"""The contract's scheduler names, as diffusers schedulers that keep the model's noise schedule."""

from __future__ import annotations

import inspect
from typing import Any

import diffusers

from tinydiffusion.errors import Unsupported

CLASSES = {
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "dpms": "DPMSolverMultistepScheduler",
    "lmsd": "LMSDiscreteScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler_a": "EulerAncestralDiscreteScheduler",
    "unipc": "UniPCMultistepScheduler",
    "lcm": "LCMScheduler",
}
FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
# How the model was trained, as against how one solver is tuned. Only these survive a swap.
_MODEL_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "timestep_spacing",
    "rescale_betas_zero_snr",
    "set_alpha_to_one",
)
# The stock pipeline forces these on any scheduler that it is given.
_FORCED = {"steps_offset": 1, "clip_sample": False}


def make_scheduler(name: str, config: dict[str, Any]) -> Any:
    if config.get("_class_name") == FLOW_EULER:
        return _flow_scheduler(name, config)
    class_name = config.get("_class_name", "") if name == "default" else CLASSES[name]
    if not hasattr(diffusers, class_name):
        raise Unsupported(f"diffusers has no scheduler '{class_name}'. Choose one with scheduler=.")
    if class_name != config.get("_class_name"):
        config = {key: config[key] for key in _MODEL_KEYS if key in config}
        config |= {"set_alpha_to_one": config.get("set_alpha_to_one", False)}
        config |= {"skip_prk_steps": True}  # as in every SD checkpoint that ships PNDM
    cls = getattr(diffusers, class_name)
    accepted = inspect.signature(cls.__init__).parameters
    return cls(**{key: value for key, value in (config | _FORCED).items() if key in accepted})


def _flow_scheduler(name: str, config: dict[str, Any]) -> Any:
    if name in ("default", "euler"):
        return getattr(diffusers, FLOW_EULER).from_config(config)
    if config.get("use_dynamic_shifting"):
        raise Unsupported("This model shifts its schedule with the size. Use scheduler=euler.")
    return getattr(diffusers, CLASSES[name])(
        use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=config.get("shift", 1.0)
    )


def resolution_shift(config: Any, patches: int) -> float:
    """A larger picture spends more of its steps at high noise (Esser et al., 2024)."""
    few, many = config["base_image_seq_len"], config["max_image_seq_len"]
    slope = (config["max_shift"] - config["base_shift"]) / (many - few)
    return float(config["base_shift"] + slope * (patches - few))


def takes_generator(scheduler: Any) -> bool:
    return "generator" in inspect.signature(scheduler.step).parameters
