"""ONNX Runtime's CUDA-only operators, from their documented meaning, to run fused graphs here."""

import numpy as np
import torch
import torch.nn.functional as F
from onnx.reference.op_run import OpRun


def operator(function):
    def run(self, *arrays, **attributes):
        tensors = [None if a is None else torch.tensor(a).float() for a in arrays]
        outputs = function(*tensors, **attributes)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return tuple(o.numpy().astype(arrays[0].dtype) for o in outputs)[: len(self.output)]

    return type(function.__name__, (OpRun,), {"op_domain": "com.microsoft", "_run": run})


def GroupNorm(x, gamma, beta, groups, activation, epsilon=1e-5, channels_last=1):
    assert channels_last and x.shape[-1] // groups % 2 == 0  # the CUDA kernel's limits
    y = F.group_norm(x.permute(0, 3, 1, 2), int(groups), gamma, beta, float(epsilon))
    return (F.silu(y) if activation else y).permute(0, 2, 3, 1)


def SkipGroupNorm(x, gamma, beta, skip, bias=None, **attributes):
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + (0 if bias is None else bias)
    return GroupNorm(total, gamma, beta, **attributes), total


def NhwcConv(x, weight, bias, pads, strides, **others):
    first = (x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2))
    return F.conv2d(*first, bias, list(strides), list(pads[:2])).permute(0, 2, 3, 1)


def MultiHeadAttention(*qkv, num_heads):
    if qkv[-1].ndim == 5:  # packed as [batch, tokens, heads, 3 or 2, head size]
        assert qkv[-1].shape[2:4] == (num_heads, 4 - len(qkv))
        qkv = [*qkv[:-1], *(part.flatten(2) for part in qkv[-1].unbind(3))]
    heads = [t.unflatten(-1, (int(num_heads), -1)).transpose(1, 2) for t in qkv]
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def SkipLayerNormalization(x, skip, gamma, beta, bias=None, epsilon=1e-12):
    total = x + skip + (0 if bias is None else bias)
    return F.layer_norm(total, gamma.shape, gamma, beta, float(epsilon)), total, total, total


def BiasSplitGelu(x, bias):
    assert x.shape[-1] in (2560, 5120, 6144, 10240, 12288)
    left, right = (x + bias).chunk(2, -1)
    return left * F.gelu(right)


def BiasAdd(x, bias, skip):
    assert x.shape[-1] in (320, 640, 768, 1280, 1536)
    return x + bias + skip


def QuickGelu(x, alpha):
    return x * torch.sigmoid(np.float32(alpha) * x)


OPERATORS = [
    operator(function)
    for function in (
        GroupNorm,
        SkipGroupNorm,
        NhwcConv,
        MultiHeadAttention,
        SkipLayerNormalization,
        BiasSplitGelu,
        BiasAdd,
        QuickGelu,
    )
]
