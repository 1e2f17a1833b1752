"""Is it still the same picture?"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

from tinydiffusion.errors import CellFailed
from tinydiffusion.files import publish
from tinydiffusion.models.stage import Stage, StageCall
from tinydiffusion.pipeline.loop import Generation
from tinydiffusion.result import Fidelity

MAX_PSNR_DB = 100.0
# Far beyond each precision's rounding: these catch a wrong graph, not a slightly worse one.
MAX_STAGE_ERROR = {"fp32": 2e-3, "int16": 0.02, "fp16": 0.05, "bf16": 0.25, "int8": 0.6}
# In lower precisions a trajectory may drift to another good picture, so only fp32 has a floor.
MIN_FP32_PSNR_DB = 30.0


def check_generation(generation: Generation) -> None:
    """Looks at the decoder's floats, since the cast to 8 bits turns a NaN into a valid pixel."""
    if not torch.isfinite(generation.decoded).all():
        raise CellFailed(
            "The output holds NaN or infinity. If the precision overflowed, try "
            "precision=bf16 or precision=fp32."
        )
    if generation.images and (generation.decoded.flatten(1).amax(1) < -1 + 1 / 255).any():
        raise CellFailed("An image is entirely black. Check the weights, or try precision=fp32.")


def psnr_db(image: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
    error = np.mean((image.astype(np.float64) - reference) ** 2)
    return min(MAX_PSNR_DB, 10 * math.log10(255**2 / error)) if error else MAX_PSNR_DB


def ssim(image: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float | None:
    """Wang et al. (2004), averaged over RGB. None for a picture smaller than the 11x11 window."""
    if min(image.shape[:2]) < 11:
        return None

    def local_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return gaussian_filter(values, (1.5, 1.5, 0), truncate=3.5)[5:-5, 5:-5]

    x, y = image / 255, reference / 255
    mean_x, mean_y = local_mean(x), local_mean(y)
    squares = mean_x**2 + mean_y**2
    variances = local_mean(x * x + y * y) - squares
    covariance = local_mean(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + 0.01**2) / (squares + 0.01**2)
    return float(np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)))


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float | None:
    """None if there is no such number: a NaN, or another shape."""
    if output.shape != expected.shape:
        return None
    error = float((output.cpu().double() - expected).norm() / expected.double().norm())
    return error if math.isfinite(error) else None


@torch.no_grad()
def compare(
    reference: Path,
    images: Sequence[Image.Image],
    stages: Mapping[str, Stage],
    calls: Mapping[str, StageCall],
    device: str,
) -> Fidelity:
    """The worst image of the batch, and each stage alone on the reference's own inputs."""
    expected = load_file(reference)
    pairs = [(np.asarray(image), expected["images"][i].numpy()) for i, image in enumerate(images)]
    errors = {}
    for name, stage in stages.items():
        if stage.shares:  # the same module in another shape
            continue
        output = calls[name](*(expected[f"{name}.{p.name}"].to(device) for p in stage.inputs))
        wanted = expected[f"{name}.output"]
        if output.shape == stage.output.shape:  # it may carry cached features after its answer
            output = output[:, : wanted.shape[1]]
        errors[name] = relative_error(output, wanted)
    similarities = [value for pair in pairs if (value := ssim(*pair)) is not None]
    return {
        "psnr_db": min((psnr_db(*pair) for pair in pairs), default=None),
        "ssim": min(similarities, default=None),
        "relative_error": errors,
    }


def save_reference_picture(reference: Path, file: Path) -> None:
    if (images := load_file(reference).get("images")) is not None:
        encoded = io.BytesIO()
        Image.fromarray(images[0].numpy()).save(encoded, "PNG")
        publish(file, encoded.getvalue())


def check_fidelity(fidelity: Fidelity, precision: str, lossy: bool = False) -> None:
    limit = MAX_STAGE_ERROR[precision]
    for stage, error in fidelity["relative_error"].items():
        if error is None:
            raise CellFailed(f"The {stage} stage gave NaN, infinity or the wrong shape.")
        if not error <= limit:
            raise CellFailed(
                f"The {stage} stage is {error:.2g} away from the stock pipeline's, and {precision} "
                f"allows {limit:g}. Try a higher precision or another engine."
            )
    if (
        precision == "fp32"
        and not lossy
        and fidelity["psnr_db"] is not None
        and not fidelity["psnr_db"] >= MIN_FP32_PSNR_DB
    ):
        raise CellFailed(
            f"The image is only {fidelity['psnr_db']:.1f} dB from the stock pipeline's, and fp32 "
            f"needs {MIN_FP32_PSNR_DB:g}."
        )
