"""The C++ kernels against torch, at sizes that fit no vector or block."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tinydiffusion.engines.fused.kernels import toolchain
from tinydiffusion.engines.fused.kernels.native import Native
from tinydiffusion.engines.fused.kernels.portable import Portable, to_pixels, to_planes

OTHER_WIDTHS = {"avx512": ["-DLANES=16", "-Wno-psabi"], "neon": ["-DLANES=4", "-DVECTORS=4"]}


@pytest.fixture(
    scope="module", params=["own", *(pytest.param(w, marks=pytest.mark.slow) for w in OTHER_WIDTHS)]
)
def native(request, tmp_path_factory):
    try:
        compiler = toolchain.find_compiler()
    except toolchain.NoKernels as reason:
        pytest.skip(str(reason))
    folder, flags = tmp_path_factory.mktemp("kernels"), OTHER_WIDTHS.get(request.param, [])
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield Native(toolchain.compile_kernels(compiler, folder, *flags))
    torch.set_num_threads(threads)


def error(output, expected):
    assert output.shape == expected.shape
    return float((output - expected).norm() / expected.norm())


def start(threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)


threads = st.sampled_from([1, 2, 5])


@settings(max_examples=60)
@given(
    batch=st.integers(1, 3),
    sides=st.tuples(st.integers(2, 37), st.integers(1, 30)),
    channels=st.sampled_from([2, 6, 32, 44, 330]),
    filters=st.sampled_from([3, 16, 37, 100]),
    shrink=st.sampled_from([None, 0, 1]),
    normalise=st.booleans(),
    threads=threads,
)
def test_convolution(native, batch, sides, channels, filters, shrink, normalise, threads):
    start(threads)
    layer, x = nn.Conv2d(channels, filters, 3, padding=1), torch.randn(batch, *sides, channels)
    size = None if shrink is None else (2 * sides[0] - shrink, 2 * sides[1])
    norm, seen = None, to_planes(x)
    if normalise:
        norm = nn.GroupNorm(2, channels)
        norm.weight.normal_(), norm.bias.normal_()
        seen = F.silu(norm(seen))
    add, residual = torch.randn(batch, filters), torch.randn(batch, *(size or sides), filters)
    convolved = to_pixels(layer(F.interpolate(seen, size) if size else seen))
    product = native.product(layer)
    for algorithm in product.algorithms(x, size):
        product.algorithm = algorithm
        output = product(x, norm, True, size, add, residual.clone(), overwrite=True)
        assert error(output - add[:, None, None] - residual, convolved) < 3e-5, algorithm


@pytest.mark.parametrize("sides", [(8, 8), (9, 13), (1, 1)])
def test_strided_convolution(native, sides):
    layer, x = nn.Conv2d(20, 24, 3, stride=2, padding=1), torch.randn(2, *sides, 20)
    assert error(native.product(layer)(x), to_pixels(layer(to_planes(x)))) < 1e-5


@settings(max_examples=40)
@given(st.integers(1, 230), st.integers(1, 700), st.integers(1, 700), st.booleans(), threads)
def test_linear_and_geglu(native, rows, channels, half, gated, threads):
    start(threads)
    layer, x = nn.Linear(channels, 2 * half), 4 * torch.randn(2, rows, channels)
    values, gates = layer(x).chunk(2, dim=-1)
    expected = values * F.gelu(gates) if gated else layer(x)
    assert error(native.product(layer, gated=gated)(x), expected) < 1e-5


@settings(max_examples=40)
@given(
    queries=st.integers(1, 300),
    keys=st.sampled_from([1, 77, 154, 192, 193, 500]),
    size=st.sampled_from([3, 40, 64, 160]),
    spread=st.sampled_from([1, 40]),
    threads=threads,
)
def test_attention(native, queries, keys, size, spread, threads):
    start(threads)
    query = spread * torch.randn(2, queries, 3 * size)
    key, value = torch.randn(2, keys, 6 * size).chunk(2, dim=-1)
    expected = Portable().attention(query.double(), key.double(), value.double(), 3)
    assert error(native.attention(query, key, value, 3), expected) < 2e-6 * spread


def test_a_large_mean_does_not_swamp_the_variance(native):
    norm, x = nn.GroupNorm(4, 16), 1000 + torch.randn(1, 40, 40, 16)
    scale, _ = native.affine(x, norm)
    deviation = x.double().view(-1, 4, 4).std((0, 2), correction=0)
    assert error(scale[0, ::4], 1 / deviation) < 1e-4


def test_nan_is_not_swallowed(native):
    x = torch.randn(1, 4, 8)
    x[0, 0, 0] = torch.nan
    assert native.attention(x, torch.ones(1, 4, 8), torch.ones(1, 4, 8), 1)[0, 0].isnan().all()
    assert native.product(nn.Linear(8, 8), gated=True)(x)[0, 0].isnan().all()


def test_a_tensor_that_does_not_fit_never_reaches_the_kernels(native):
    product = native.product(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="does not fit"):
        product(torch.zeros(2, 7))
    with pytest.raises(TypeError, match="float32"):
        product(torch.zeros(2, 8, dtype=torch.half))
