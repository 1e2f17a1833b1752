"""Hands planned cells to a Hydra launcher plugin, such as `hydra/launcher=joblib`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from tinydiffusion.cli.overrides import quote
from tinydiffusion.cli.plan import Plan
from tinydiffusion.sweep.process import run_cell


def has_plugin_launcher(plan: Plan) -> bool:
    return plan.hydra is not None and "BasicLauncher" not in plan.hydra.hydra.launcher._target_


def launch(plan: Plan, folders: Sequence[Path]) -> None:
    """The jobs only write result files. The driver publishes them afterwards."""
    config = plan.hydra
    assert config is not None
    config.hydra.sweep.dir = str(folders[0].parent / "launcher")
    HydraConfig.instance().set_config(config)
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(plan.loader, Callbacks(config)),
        task_function=partial(_job, tuple(folders)),
        config=config,
    )
    # Each job composes its config anew, and would otherwise write under multirun/.
    place = [f"hydra.sweep.dir={quote(config.hydra.sweep.dir)}", "hydra.output_subdir=null"]
    launcher.launch([[*point, *place] for point in plan.overrides], initial_job_idx=0)


def _job(folders: Sequence[Path], config: DictConfig) -> None:
    run_cell(folders[HydraConfig.get().job.num])
