import numpy as np
import pytest
import torch
from skimage import metrics

from tinydiffusion.errors import CellFailed
from tinydiffusion.measure.fidelity import check_fidelity, psnr_db, relative_error, ssim


def test_metrics_agree_with_scikit_image():
    rng = np.random.default_rng(0)
    a = rng.integers(200, size=(40, 56, 3), dtype=np.uint8)
    b = a + rng.integers(55, size=a.shape, dtype=np.uint8)
    assert psnr_db(a, b) == pytest.approx(metrics.peak_signal_noise_ratio(a, b))
    assert ssim(a, b) == pytest.approx(
        metrics.structural_similarity(
            a, b, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
        )
    )
    assert psnr_db(a, a) == 100
    assert ssim(a[:8], b[:8]) is None


def test_nan_never_passes_a_threshold():
    error = relative_error(torch.tensor([torch.nan]), torch.ones(1))
    with pytest.raises(CellFailed, match="NaN"):
        check_fidelity({"psnr_db": 100, "relative_error": {"unet": error}}, "fp16")


def test_right_stages_do_not_excuse_a_wrong_picture():
    with pytest.raises(CellFailed, match="only 12"):
        check_fidelity({"psnr_db": 12, "relative_error": {"unet": 0}}, "fp32")
