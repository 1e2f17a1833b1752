"""From a plan to a finished sweep, for the command line and the Python interface."""

from __future__ import annotations

from collections.abc import Sequence

from tinydiffusion.config.plan import Plan
from tinydiffusion.config.rounds import budget_seconds
from tinydiffusion.sweep.folder import Sweep
from tinydiffusion.sweep.launcher import plugin_launcher
from tinydiffusion.sweep.runner import Ledger, plain_console, run_sweep
from tinydiffusion.sweep.tracking.store import Store


def start_sweep(plan: Plan, command: Sequence[str], quiet: bool = False) -> Ledger:
    first = plan.settings[0]
    tracking, launcher = first.tracking, plugin_launcher(plan)
    store = Store.at(tracking.uri, tracking.experiment) if tracking.enabled else None
    chosen_by = plan.hydra_words if launcher else []
    sweep = Sweep.create(
        plan.cells,
        command,
        store.record if store else {},
        chosen_by,
        name=first.name,
        budget_s=budget_seconds(first.rounds, first.budget),
        alternate=first.alternate,
    )
    return run_sweep(sweep, store, plain_console(quiet), launcher)
