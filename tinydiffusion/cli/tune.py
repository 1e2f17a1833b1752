"""`tinydiffusion tune`: the fastest settings on this machine within limits, as a config file."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinydiffusion.cell import Cell
from tinydiffusion.cli.parser import Parser
from tinydiffusion.config.config_file import to_words, with_configs, write_config
from tinydiffusion.config.plan import planned
from tinydiffusion.engines.base import engine_class
from tinydiffusion.errors import Unsupported, UsageError
from tinydiffusion.host.machine import has_bf16, usable_cores
from tinydiffusion.sweep.folder import Sweep
from tinydiffusion.sweep.runner import close_abandoned, keeping, plain_console, shown_path
from tinydiffusion.sweep.tracking.store import Store
from tinydiffusion.tune.search import Choice, Search, Space, Trial
from tinydiffusion.tune.trials import Trials

_ABOUT = """\
Search engines, providers, precisions, threads, the lossy options and an engine for each stage.

  tinydiffusion tune model=sd15 min_psnr=35 max_memory=4GB budget=10m -o best.yaml
  tinydiffusion best.yaml

  min_psnr    dB from the stock picture (35)
  max_memory  the peak on the GPU if one is used, else the resident peak (no limit)
  budget      for the whole search, its builds included (10m)

Other keys describe the work. A searched key narrows the search, as in engine=ort,fused."""
# Those that build quickly and usually win come first, in case the budget runs out.
ENGINES = ("fused", "torch", "trt", "trt_rtx", "openvino", "ort", "coreml", "compile")
_SEARCHED: dict[str, Any] = {
    **dict.fromkeys(("engine", "provider", "precision", "memory"), str),
    **{"threads": int, "deep_cache": int, "guidance_until": float},
}
_LIMITS = {
    "min_psnr": ("35", {"": 1, "db": 1}),
    "max_memory": (None, {"mb": 1, "mib": 1, "m": 1, "gb": 1024, "gib": 1024, "g": 1024}),
    "budget": ("10m", {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}),
}
_PATHS = ("weights", "prompts_file", "init_image", "control_image", "controlnet", "vae", "refiner")


def main(words: Sequence[str]) -> int:
    started = time.monotonic()
    parser = Parser("tune", _ABOUT)
    parser.add_overrides()
    parser.add_argument("-o", "--out", type=Path, help="default: best.yaml in the search's folder")
    args = parser.parse_intermixed_args(words)
    if bare := [word for word in with_configs(args.overrides) if "=" not in word]:
        raise UsageError(f"'{bare[0]}' is not key=value. Put quotes around a value with spaces.")
    given = dict(word.split("=", 1) for word in with_configs(args.overrides))
    min_psnr, max_memory, budget = (_limit(key, given.pop(key, None)) for key in _LIMITS)
    narrowed = {key: _values(key, given.pop(key)) for key in _SEARCHED if key in given}
    if args.out and not args.out.absolute().parent.is_dir():
        raise UsageError(f"There is no folder {args.out.parent} for --out. Make it first.")
    with planned(to_words(given), False, args.config_dir) as plan:
        cell, tracking = plan.cells[0], plan.settings[0].tracking
    if cell.part != "pipeline":
        raise UsageError("tune times the whole pipeline. Leave part= out.")
    space = _space(cell, given, narrowed, args.config_dir)

    console = plain_console()
    store = Store.at(tracking.uri, tracking.experiment) if tracking.enabled else None
    if random := cell.weights == "random":
        console.print("Random weights: fidelity means nothing, so only lossless options are tried.")
    close_abandoned(store, console)
    sweep = Sweep.create([], ["tune", *words], store.record if store else {})
    with keeping(sweep, store, console) as ledger:
        trials = Trials(ledger, to_words(given), args.config_dir, started + (budget or 0))
        best = Search(space, trials, None if random else min_psnr, max_memory).run()
    if trials.skipped:
        console.print(
            f"{trials.skipped} trials did not fit in the budget. Raise it to include them."
        )
    if best is None:
        console.print(
            "No setting was confirmed within the limits. Raise budget or max_memory, or lower "
            f"min_psnr. The trials are in {shown_path(sweep.path)}."
        )
        return 1
    out = args.out or sweep.path / "best.yaml"
    summary = _summary(best)
    write_config(out, _config(given, best), f"From tinydiffusion tune: {summary}")
    console.print(f"Best: {' '.join(to_words(_changes(best.choice)))}: {summary}")
    console.print(f"To run it: tinydiffusion {shown_path(out)}")
    return 0


def _limit(key: str, text: str | None) -> float | None:
    default, units = _LIMITS[key]
    if (text := text or default) is None:
        return None
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not match or match[2] not in units or (key != "min_psnr" and not float(match[1])):
        raise UsageError(f"Cannot read {key}={text}. Write it as in {key}={default or '4GB'}.")
    return float(match[1]) * units[match[2]]


def _values(key: str, text: str) -> list[Any]:
    try:
        return [_SEARCHED[key](value) for value in text.split(",")]
    except ValueError:
        raise UsageError(f"Cannot read {key}={text}. List its values, parted by commas.") from None


def _space(cell: Cell, given: Choice, narrowed: Choice, config_dir: Path | None) -> Space:
    others = {key: values for key, values in narrowed.items() if key != "engine"}
    for key, values in others.items():  # a wrong value must be an error, and no failed trial
        with planned(to_words(given | {key: values}), True, config_dir):
            pass
    engines = to_words(given | {"engine": narrowed.get("engine", ENGINES)})
    with planned(engines, True, config_dir) as plan:
        cells = [one for one in plan.cells if one.round == 0]
    places, refusals = [], []
    for one in cells:
        cls = engine_class(one.engine_class)
        for provider in narrowed.get("provider", cls.providers):
            try:
                cls.resolve(replace(one, provider=provider))
                places.append({"engine": one.engine, "provider": provider})
            except Unsupported as error:
                refusals.append(str(error))
    if not places:
        raise UsageError(f"There is nothing to tune. {refusals[0]}")
    places.sort(key=lambda place: place["provider"] == "cpu")
    on_cpu, cores = places[0]["provider"] == "cpu", usable_cores()
    space = Space(
        places,
        ["auto", "int8", *["bf16"] * (has_bf16() or not on_cpu), *["fp32"] * (not on_cpu)],
        [None, *([n for n in (cores // 2, cores // 4) if n] if on_cpu else [])],
        ["normal", "low"],
        [1, 2, 3, 5],
        [1.0, 0.8, 0.6, 0.4],
        mix=len({place["engine"] for place in places}) > 1,
    )
    for key, values in others.items():
        if key != "provider":
            numeric = _SEARCHED[key] is not str
            setattr(space, key, sorted(values, reverse=key != "deep_cache") if numeric else values)
    if cell.weights == "random":
        space.precision, space.deep_cache, space.guidance_until = space.precision[:1], [1], [1.0]
    return space


def _changes(choice: Choice) -> Choice:
    usual = {"precision": "auto", "threads": None, "memory": "normal"}
    usual |= {"deep_cache": 1, "guidance_until": 1.0}  # type: ignore[dict-item]
    return {key: value for key, value in choice.items() if usual.get(key, "") != value}


def _config(given: Choice, best: Trial) -> Choice:
    """It works from any folder, and holds no credential."""
    work = {k: v for k, v in given.items() if not k.startswith("tracking.") and k != "timeout"}
    for key in work.keys() & {*_PATHS, "lora", "cache_dir"}:
        with suppress(OSError):
            if (path := Path(work[key]).expanduser()).exists():
                work[key] = str(path.absolute())
    for key, text in work.items():
        if re.fullmatch(r"0|[1-9]\d{0,15}", text):
            work[key] = int(text)
    return work | _changes(best.choice) | {"precision": best.result.config["precision"]}


def _summary(best: Trial) -> str:
    result, lossy = best.result, {"deep_cache", "guidance_until"} & _changes(best.choice).keys()
    psnr_db = (result.fidelity or {}).get("psnr_db")
    return (
        f"{result.median_ms('total'):,.1f} ms for {result.config['steps']} steps, "
        f"{result.peak_gpu_mb or result.peak_rss_mb:,.0f} MB"
        + (f", {psnr_db:.1f} dB from the stock picture" if psnr_db is not None else "")
        + " (lossy)" * bool(lossy)
        + " (random weights)" * result.random_weights
    )
