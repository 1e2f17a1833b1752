"""Copies results to MLflow: a parent run for the sweep, and a child for each cell.

The files are the record. Whatever goes wrong here is a warning, and the sweep goes on.
"""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tinydiffusion.analysis.rows import metrics, parameters
from tinydiffusion.engines.profiling import TABLE, TRACE
from tinydiffusion.errors import first_line
from tinydiffusion.files import digest, scrub
from tinydiffusion.result import REFERENCE, Result
from tinydiffusion.sweep.folder import Sweep
from tinydiffusion.sweep.process import LOG
from tinydiffusion.sweep.tracking.store import Store, children, search

REPORT = "report"
UNDELIVERED = ".undelivered"  # in a sweep's folder until its parent run is closed
MAX_VALUE_LENGTH = 5_000  # MLflow cuts longer ones; result.json, an artifact, has them whole
_METRIC_COLUMNS = ("total_ms", "clip_ms", "unet_ms", "vae_ms", "peak_rss_mb", "psnr_db")


class Tracker:
    """It goes by what the store holds, so logging a sweep again doubles nothing."""

    def __init__(
        self, store: Store | None, sweep: Sweep, warn: Callable[[str], None], patient: bool = False
    ) -> None:
        self.store, self.sweep, self.warn, self.patient = store, sweep, warn, patient
        self.client: Any = None
        self.reachable = store is not None
        self.logged = 0
        self._earlier: dict[str, Any] = {}  # each cell's run from before this command
        self._in_flight: str | None = None

    def log(self, label: str, folder: Path, result: Result) -> None:
        if not self.reachable:
            return
        with self._forgiving():
            if self.client is None:
                self._open(result)
            if earlier := self._earlier.pop(folder.name, None):
                if earlier.data.tags.get("result_id") == result.id:
                    return
                self.client.delete_run(earlier.info.run_id)  # a failure that has been run again
            self._log_child(label, folder, result)
            self.logged += 1

    def close(self, status: str) -> None:
        if not self.reachable:
            return
        with self._forgiving():
            if self._in_flight:
                self._discard(self._in_flight)
            if "run_id" in self.sweep.mlflow:
                if self.client is None:
                    self._open(None)
                run_id, path = self.sweep.mlflow["run_id"], self.sweep.path
                for file in filter(Path.exists, (path / "results.csv", path / "sweep.json")):
                    self.client.log_artifact(run_id, str(file))
                if (path / REPORT).is_dir():
                    self.client.log_artifacts(run_id, str(path / REPORT), REPORT)
                self.client.set_terminated(run_id, status)
                (path / UNDELIVERED).unlink(missing_ok=True)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from MLflow, SQLAlchemy, the HTTP client or an artifact store
            self.reachable = False
            self.warn(
                f"warning: MLflow failed ({scrub(first_line(error))[:200]}). The results are kept "
                f"as files. To log them later: tinydiffusion import outputs/{self.sweep.path.name}"
            )

    def _open(self, first: Result | None) -> None:
        assert self.store is not None
        sweep = self.sweep
        with suppress(OSError):
            (sweep.path / UNDELIVERED).touch()
        if self.store.record.items() - sweep.mlflow.items():
            sweep.mlflow = self.store.record
            sweep.save()
        self.client = self.store.connect(self.patient)
        experiment_id = self.store.experiment_id(self.client)
        sweep_id = digest([sweep.path.name, sweep.created])
        if parents := search(self.client, experiment_id, "sweep_id", sweep_id):
            run_id = parents[0].info.run_id
        else:
            model = (
                first.config["model"] + " (random weights)" * first.random_weights if first else ""
            )
            command = shlex.join(["tinydiffusion", *sweep.command])[:MAX_VALUE_LENGTH]
            tags = {"command": command, "sweep_id": sweep_id}
            name = f"{model} {sweep.path.name}".strip()
            run_id = self.client.create_run(experiment_id, run_name=name, tags=tags).info.run_id
        sweep.mlflow = self.store.record | {"experiment_id": experiment_id, "run_id": run_id}
        sweep.save()
        key = f"mlflow.sharedViewState.{run_id}"
        self.client.set_experiment_tag(experiment_id, key, json.dumps(_view(run_id)))
        for run in children(self.client, experiment_id, run_id) if parents else ():
            if run.info.status == "RUNNING" or "result_id" not in run.data.tags:
                self._discard(run.info.run_id)
            else:
                self._earlier[run.data.tags.get("cell")] = run

    def _discard(self, run_id: str) -> None:
        """A run whose logging was cut short."""
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)

    def _log_child(self, label: str, folder: Path, result: Result) -> None:
        from mlflow.entities import Metric, Param

        tags = {
            "mlflow.parentRunId": self.sweep.mlflow["run_id"],
            "status": result.status,
            "error": result.error,
            "warnings": " ".join(result.warnings),
            "cell_id": result.cell_id,
            "cell": folder.name,
            "external": result.external,
            "sweep": self.sweep.path.name,
            "machine": result.machine.get("id"),
            "machine_label": result.machine.get("label"),
            "cpu": result.machine.get("cpu"),
            "gpu": (result.machine.get("gpu") or {}).get("name"),
        }
        run_id = self.client.create_run(
            self.sweep.mlflow["experiment_id"],
            run_name=label,
            tags={key: str(value)[:MAX_VALUE_LENGTH] for key, value in tags.items() if value},
        ).info.run_id
        self._in_flight = run_id
        now_ms = int(time.time() * 1000)
        values = [Metric(key, value, now_ms, 0) for key, value in metrics(result).items()]
        for stage, samples in result.samples_ms.items():
            values += [Metric(f"samples/{stage}_ms", v, now_ms, i) for i, v in enumerate(samples)]
        params = [Param(k, str(v)[:MAX_VALUE_LENGTH]) for k, v in parameters(result).items()]
        self.client.log_batch(run_id, values, params)
        for name in ("result.json", LOG, TABLE, TRACE, REFERENCE):
            if (folder / name).exists():
                self.client.log_artifact(run_id, str(folder / name))
        if (folder / "images").is_dir():
            self.client.log_artifacts(run_id, str(folder / "images"), "images")
        if result.samples_ms:
            self._log_waterfall(run_id, label, result)
        self.client.set_tag(run_id, "result_id", result.id)  # last, so it marks a whole run
        status = {"ok": "FINISHED", "failed": "FAILED", "unsupported": "KILLED"}[result.status]
        self.client.set_terminated(run_id, status)
        self._in_flight = None

    def _log_waterfall(self, run_id: str, label: str, result: Result) -> None:
        """Replays the timed run of median length as a trace."""
        from mlflow import start_span_no_context as start_span

        totals = result.samples_ms["total"]
        run = totals.index(sorted(totals)[(len(totals) - 1) // 2])
        cursor_ns = time.time_ns() - round(totals[run] * 1e6)
        root = self.client.start_trace(
            label,
            inputs={"prompt": result.config["prompts"][run % len(result.config["prompts"])]},
            experiment_id=self.sweep.mlflow["experiment_id"],
            run_id=run_id,
            start_time_ns=cursor_ns,
        )
        for stage in (name for name in result.samples_ms if not name.startswith("total")):
            span = start_span(stage.upper(), parent_span=root, start_time_ns=cursor_ns)
            cursor_ns += round(result.samples_ms[stage][run] * 1e6)
            span.end(end_time_ns=cursor_ns)
        root.end(outputs={"total_ms": totals[run]}, end_time_ns=cursor_ns)


def _view(parent_id: str) -> dict[str, Any]:
    """The UI's own, undocumented, format for a shared table."""
    return {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent_id}'",
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in _METRIC_COLUMNS),
            "params.`weights`",
            "tags.`status`",
        ],
        "runsExpanded": {parent_id: True},
        "orderByKey": "metrics.`total_ms`",
        "orderByAsc": True,
    }
