"""One cell from `cell.json` to its result. Whatever must be built is built by a child process."""

from __future__ import annotations

import re
import shutil
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tinydiffusion.cell import Cell
from tinydiffusion.engines.base import Engine, engine_class, engines_that_run
from tinydiffusion.engines.profiling import write_profile
from tinydiffusion.errors import CellFailed, Unsupported, UsageError, explain_os_error, first_line
from tinydiffusion.files import anonymous, read_json, write_json
from tinydiffusion.host.allocator import configure_allocator
from tinydiffusion.host.cache import Cache, NotCached
from tinydiffusion.host.machine import describe_machine
from tinydiffusion.measure.capacity import check_capacity
from tinydiffusion.measure.caveats import caveats, cut_prompt
from tinydiffusion.measure.progress import FETCHING, WAITING, report
from tinydiffusion.measure.reference import reference
from tinydiffusion.measure.spawn import explain_exit, from_outside, worker_command
from tinydiffusion.measure.turns import turn
from tinydiffusion.models.model import Model
from tinydiffusion.pipeline.parts import timed_stages
from tinydiffusion.result import REFERENCE, Result, Status

PREPARED = ".prepared"  # the child's answer
_BUILDING = {
    "weights": f"{FETCHING} weights",
    "onnx": "exporting",
    "calibration": "calibrating",
    "engines": "building",
    "shapes": "tracing shapes",
    "references": "making the reference",
}


class Transient(CellFailed):
    """Nothing about the cell itself was wrong."""


class Ready(NamedTuple):
    model: Model
    engine: Engine
    reference: Path | None


def run(folder: Path, fill_cache: Callable[[Path], None] | None = None) -> Result:
    """Never raises: whatever goes wrong is the result."""
    planned = Cell.load(folder)
    known: dict[str, Any] = {"machine": describe_machine(planned.label), "warnings": []}
    try:
        fields = _measure(planned, folder, known, fill_cache or _fill_cache_in_child)
    except Exception as error:
        status, cause, known["transient"] = _diagnose(error)
        return Result.without_timings(planned, status, cause, **known)
    return Result(status="ok", cell_id=planned.id, round=planned.round, **known, **fields)


def prepare(folder: Path, export_to: Path | None = None) -> None:
    """The child's whole job, and with `export_to` that of `tinydiffusion export`."""
    planned = Cell.load(folder)
    cache = Cache(Path(planned.cache_dir), may_build=True, on_build=partial(_announce, folder))
    cache.on_wait = lambda name: report(folder, f"{WAITING} for {name}" if name else "preparing")
    answer: dict[str, Any] = {}
    try:
        cls = engine_class(planned.engine_class)
        cell = cls.resolve(planned, exporting=export_to is not None)
        if export_to:
            check_capacity(replace(cell, provider="cpu", verify=False, batch_size=1))
            import_networks()
            model = Model(cell, cache)
            with turn(cell, folder):
                cls(model.cell, cache).export(model, export_to)
            answer |= {"config": model.cell.config, "build_s": cache.seconds("engines")}
        else:
            start_torch(cell)
            gather(cell, cache)
    except Exception as error:
        answer["status"], answer["error"], answer["transient"] = _diagnose(error)
    write_json(folder / PREPARED, answer | {"built": cache.built, "repairs": cache.repairs})


def gather(cell: Cell, cache: Cache) -> Ready:
    model = Model(cell, cache)
    engine = engine_class(cell.engine_class)(model.cell, cache)
    # The reference comes first: an engine's build may hold on to memory or change settings.
    verifiable = cell.verify and not model.checkpoint.is_onnx
    expected = reference(model, engine.device, cache) if verifiable else None
    engine.prepare(model)
    return Ready(model, engine, expected)


def import_networks() -> None:
    """Both libraries import lazily, and these bring nearly all that any model needs."""
    from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401
    from transformers import CLIPTextModel, CLIPTokenizer  # noqa: F401


def start_torch(cell: Cell) -> None:
    """Imports and sets up torch, so that neither counts as loading or building."""
    import torch

    import_networks()
    device = engine_class(cell.engine_class).providers[cell.provider]
    if device != "cpu":
        if not getattr(torch, device).is_available():
            raise Unsupported(
                f"torch {torch.__version__} cannot use provider={cell.provider}. Check that the "
                "driver is new enough for it, and that the device is visible."
            )
        torch.zeros(1, device=device)
    if cell.threads:
        torch.set_num_threads(cell.threads)
    # By default cuDNN rounds fp32 to TF32, which is not the precision that was asked for.
    torch.backends.cudnn.allow_tf32 = False


def _measure(
    planned: Cell, folder: Path, known: dict[str, Any], fill_cache: Callable[[Path], None]
) -> dict[str, Any]:
    """Returns the timings. What holds even for a failed cell goes into `known` on the way."""
    try:
        cell = engine_class(planned.engine_class).resolve(planned)
    except Unsupported as error:
        others = ", ".join(engines_that_run(planned))
        raise Unsupported(f"{error} Engines that run here: {others or 'none'}.") from None
    known["config"] = cell.config
    check_capacity(cell)
    with turn(cell, folder):
        return _measure_in_turn(cell, folder, known, fill_cache)


def _measure_in_turn(
    cell: Cell, folder: Path, known: dict[str, Any], fill_cache: Callable[[Path], None]
) -> dict[str, Any]:
    cache = Cache(Path(cell.cache_dir))
    report(folder, "starting")
    try:
        model, engine, expected = gather(cell, cache)
    except NotCached:
        fill_cache(folder)
        answer = read_json(folder / PREPARED)
        (folder / PREPARED).unlink()
        known["built"] = answer["built"]
        known["warnings"] += answer["repairs"]
        if "error" in answer:
            kind = Unsupported if answer["status"] == "unsupported" else CellFailed
            raise (Transient if answer["transient"] else kind)(answer["error"]) from None
        model, engine, expected = gather(cell, cache)
    cell = model.cell
    start_torch(cell)
    from tinydiffusion.measure import compute, fidelity, timing

    allocator = configure_allocator(cell)
    known["config"] = cell.config
    known["machine"] = describe_machine(cell.label, engine.device)
    known["machine"] |= {"threads": cell.threads, "allocator": allocator}
    cut = cut_prompt(model)
    known["prompt_truncated"] = bool(cut)
    known["warnings"] += filter(None, [cut, *caveats(model)])
    known["runtime"] = engine.runtime
    whole = engine.runtime.setdefault("fp32_parts", [])
    whole += [part for part in model.fp32_parts if part.partition(".")[0] not in whole]

    shutil.rmtree(folder / "images", ignore_errors=True)
    measured = timing.measure(cell, engine.device, partial(engine.pipeline, model), folder)
    known["warnings"] += map(anonymous, [*engine.warnings, *measured.warnings])
    if measured.flagged:
        known["warnings"].append("The safety checker blanked a picture: see flagged_images.")
    if expected:
        report(folder, "verifying")
        known["fidelity"] = fidelity.compare(
            expected,
            measured.first_images,
            timed_stages(model),
            measured.pipeline.stages,
            engine.device,
        )
        fidelity.save_reference_picture(expected, folder / REFERENCE)
        fidelity.check_fidelity(known["fidelity"], cell.precision, bool(cell.lossy))
    if cell.profile:
        report(folder, "profiling")
        write_profile(engine.profile(model, measured.pipeline), cell.config["weights"], folder)
    setup_s = {
        "export": cache.seconds("onnx"),
        "build": cache.seconds("engines") + cache.seconds("calibration"),
        "load": measured.load_s,
        "first_image": measured.clocks[0].total_ms / 1000,
    }
    fields = timing.result_fields(measured, cell)
    medians_ms = {name: stats["median"] for name, stats in fields["stats_ms"].items()}
    spans = {"unet": "network", "controlnet": "controlnet_call", "refiner": "refiner_call"}
    calls = {stage: len(measured.clocks[-1].spans_ms(span)) for stage, span in spans.items()}
    return fields | {
        "setup_s": {k: v for k, v in setup_s.items() if v},
        "compute": compute.describe_compute(model, engine.device, medians_ms, calls),
    }


def _fill_cache_in_child(folder: Path) -> None:
    (folder / PREPARED).unlink(missing_ok=True)
    with subprocess.Popen(worker_command(folder, "--prepare")) as child:
        # The child spends its first seconds on the same imports, so these cost nothing now.
        import_networks()
    if not (folder / PREPARED).exists():
        kind = Transient if from_outside(child.returncode) else CellFailed
        raise kind(f"The process that fills the cache {explain_exit(child.returncode)}.")


def _announce(folder: Path, artefact: str) -> None:
    kind, _, name = artefact.partition("/")
    report(folder, f"{_BUILDING.get(kind, kind)} ({name})")


def _diagnose(error: Exception) -> tuple[Status, str, bool]:
    """The status, the cause, and whether the failure is transient."""
    if disk := explain_os_error(error.__cause__ or error):
        return "failed", disk, True
    if isinstance(error, Unsupported):
        return "unsupported", str(error), False
    if isinstance(error, CellFailed | UsageError):
        return "failed", str(error), isinstance(error, Transient)
    with suppress(OSError):
        traceback.print_exception(error)  # into the cell's log
    cause = f"{type(error).__name__}: {first_line(error)}"
    if re.search(
        r"MemoryError|out of memory|(can't|cannot|failed to) allocate|bad_alloc", cause, re.I
    ):
        cause = f"Out of memory: try a smaller size or batch, or memory=low. ({cause[:200]})"
    return "failed", cause, False
