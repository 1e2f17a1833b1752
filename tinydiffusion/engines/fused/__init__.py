"""Our own engine and its kernels."""

from tinydiffusion.engines.fused.engine import Fused

__all__ = ["Fused"]
