"""Find the fastest way to run a Stable Diffusion model, and check that it is the same picture."""

import os

__version__ = "0.1.0"
__all__ = ["__version__"]

# Each library reads its switch on import, so this cannot wait for a function call.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "DO_NOT_TRACK": "1",
}.items():
    os.environ.setdefault(_name, _value)
