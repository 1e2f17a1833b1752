"""A network in the user's own process, whose weights and settings may change at any time."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tinydiffusion.errors import Unsupported
from tinydiffusion.files import digest
from tinydiffusion.host.allocator import release_freed_memory
from tinydiffusion.host.cache import Cache
from tinydiffusion.pipeline.recorded.calls import float_type
from tinydiffusion.pipeline.recorded.networks import METHODS

PLACES, RUN = 5, 4  # a weight's samples. Each place reads pages of an offloaded one back in
LARGE = 4096  # elements. Smaller weights are not worth offloading
_PLAIN = (bool, int, float, str, type(None))
_OFFLOADED = "weights.safetensors"


def settings(network: nn.Module) -> list[Any]:
    """All that shapes its output but the tensors: classes, switches, processors, LoRA scales."""
    found: list[Any] = []
    for path, module in network.named_modules():
        own = vars(module)
        found += [path, type(module).__name__, _plain_attributes(own)]
        if (processor := own.get("processor", module._modules.get("processor"))) is not None:
            scale = getattr(processor, "scale", None)  # an IP-Adapter's is a list
            backend = str(getattr(processor, "_attention_backend", None))
            found += [type(processor).__name__, _plain_attributes(vars(processor))]
            found += [repr(scale), backend]
        if "merged_adapters" in own:  # a layer of peft's
            scales = {name: round(float(s), 9) for name, s in own.get("scaling", {}).items()}
            layer: Any = module
            found += [scales, [*layer.active_adapters], layer.disable_adapters]
            found += [[*layer.merged_adapters]]
    return found


def tensor_state(network: nn.Module) -> list[Any]:
    """Changes when a tensor does. `fuse_lora` writes past torch's counter, hence the samples."""
    tensors = list(chain(network.parameters(), network.buffers()))
    state: list[Any] = [(t.data_ptr(), t.dtype, t.is_inference() or t._version) for t in tensors]
    samples: dict[torch.device, list[Tensor]] = {}
    for weight in network.parameters():
        run = min(RUN, weight.numel())
        step = (weight.numel() - run) // (PLACES - 1)
        sample = weight.data.as_strided((PLACES, run), (step, 1))
        samples.setdefault(weight.device, []).append(sample.flatten())
    return state + [torch.cat(some).double().cpu().numpy().tobytes() for some in samples.values()]


def content(network: nn.Module) -> str:
    """The same for the same weights, in any process."""
    hasher = hashlib.sha256()
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config = getattr(network, "config", {})
    config = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    public = {key: repr(value) for key, value in config.items() if not key.startswith("_")}
    return digest([hasher.hexdigest(), public])


def check_plain(name: str, network: nn.Module) -> None:
    """Refuses what moves, repacks or replaces weights behind the network's own back."""
    for module in network.modules():
        own = vars(module)
        reason = None
        if "_hf_hook" in own:
            reason = "is offloaded. Call pipe.remove_all_hooks(), and give accelerate memory='low'"
        elif getattr(own.get("_diffusers_hook"), "hooks", None):
            reason = "has diffusers' hooks for a cache, offloading or casting. Leave those out"
        elif "_orig_mod" in module._modules or own.get("_compiled_call_impl"):
            reason = "is compiled. Leave torch.compile out, or give accelerate engine='compile'"
        elif own.get("hf_quantizer"):
            reason = "is quantised. Load it in fp32, fp16 or bf16"
        if reason:
            raise Unsupported(f"Cannot accelerate the {name}: it {reason}.")


def twin(network: nn.Module) -> Any:
    """The same tensors in new modules, which an engine may move, cast and replace."""
    memo: dict[int, Any] = {id(b): b.detach() for b in network.buffers()}
    memo |= {id(p): nn.Parameter(p.data, requires_grad=False) for p in network.parameters()}
    stand_ins = [name for name in METHODS if name in vars(network)]
    memo |= {id(vars(network)[name]): None for name in stand_ins}
    other = copy.deepcopy(network, memo)
    for name in stand_ins:
        del vars(other)[name]
    return other


def for_an_engine(network: nn.Module, dtype: torch.dtype, lora_scale: float) -> Any:
    """A twin on the CPU, with each LoRA merged into a copy of its layer's weight."""
    other = twin(network).to("cpu")
    if float_type(other) != dtype:
        # Buffers that a checkpoint does not hold, such as rotary frequencies, stay as they are.
        for tensor in other.state_dict(keep_vars=True).values():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
    for path, layer in list(other.named_modules()):
        if "merged_adapters" not in vars(layer):
            continue
        base = layer.get_base_layer()
        for name, weight in list(base.named_parameters(recurse=False)):
            setattr(base, name, nn.Parameter(weight.data.clone(), requires_grad=False))
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not (layer.disable_adapters or layer.merged):
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(lora_scale)
            layer.merge()
        other.set_submodule(path, base)
    return other


def lora_scale(kwargs: dict[str, Any]) -> float:
    """What diffusers would scale the LoRA layers by during this call."""
    options = (value for name, value in kwargs.items() if name.endswith("attention_kwargs"))
    return next((float(one.get("scale", 1.0)) for one in options if one), 1.0)


def offload(network: nn.Module, cache: Cache, name: str, fingerprint: str) -> None:
    """Its large weights become a private mapping of a file, in memory only when they are read."""
    # The first one stays, since it tells the pipeline its device.
    large = {n: p for n, p in list(network.named_parameters())[1:] if p.numel() >= LARGE}

    def write(folder: Path) -> None:
        save_file({n: p.data.cpu().contiguous() for n, p in large.items()}, folder / _OFFLOADED)

    entry = cache.get("weights", f"offloaded_{name}", {"weights": fingerprint}, write)
    for key, tensor in load_file(entry.path / _OFFLOADED).items():
        large[key].data = tensor
    _drop_cached_pages(entry.path / _OFFLOADED)
    release_freed_memory()


def bring_back(network: nn.Module) -> None:
    first, *others = network.parameters()
    for weight in others:
        weight.data = weight.data.to(first.device, copy=True)


def _drop_cached_pages(path: Path) -> None:
    """Linux caches a new file in 2 MB pieces, and each sample of a weight would map one."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _plain_attributes(own: dict[str, Any]) -> Iterable[Any]:
    return [(k, v) for k, v in own.items() if isinstance(v, _PLAIN) and not k.startswith("_")]
