"""TensorRT and TensorRT-RTX."""

from tinydiffusion.engines.trt.engine import Trt, TrtRtx

__all__ = ["Trt", "TrtRtx"]
