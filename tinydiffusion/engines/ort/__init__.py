"""ONNX Runtime."""

from tinydiffusion.engines.ort.engine import Ort

__all__ = ["Ort"]
