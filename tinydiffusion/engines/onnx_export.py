"""The name under which the manual gives the ONNX export to outside engines."""

from tinydiffusion.engines.onnx.export import export

__all__ = ["export"]
