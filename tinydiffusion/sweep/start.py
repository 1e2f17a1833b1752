"""From a plan to a finished sweep, for the command line and the Python interface."""

from __future__ import annotations

from collections.abc import Sequence

from tinydiffusion.config.plan import Plan
from tinydiffusion.config.rounds import budget_seconds
from tinydiffusion.sweep.folder import Sweep
from tinydiffusion.sweep.launcher import plugin_launcher
from tinydiffusion.sweep.runner import Ledger, plain_console, run_sweep
from tinydiffusion.sweep.sweeper import check_sweeper, run_trials
from tinydiffusion.sweep.tracking.store import Store


def start_sweep(plan: Plan, command: Sequence[str], quiet: bool = False) -> Ledger:
    first, launcher, console = plan.settings[0], plugin_launcher(plan), plain_console(quiet)
    tracking = first.tracking
    store = Store.at(tracking.uri, tracking.experiment) if tracking.enabled else None
    if plan.has_sweeper:
        check_sweeper(plan)
    sweep = Sweep.create(
        [] if plan.has_sweeper else plan.cells,
        command,
        store.record if store else {},
        plan.hydra_words if launcher else [],
        plan.folder,
        name=first.name,
        budget_s=budget_seconds(first.rounds, first.budget),
        alternate=first.alternate,
    )
    if plan.has_sweeper:
        run_trials(plan, sweep, console, launcher)
    return run_sweep(sweep, store, console, launcher)
