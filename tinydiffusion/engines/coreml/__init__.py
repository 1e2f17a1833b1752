"""Core ML."""

from tinydiffusion.engines.coreml.engine import CoreMl

__all__ = ["CoreMl"]
