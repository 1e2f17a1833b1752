"""Copies results to MLflow: a parent run for the sweep, and a child for each cell.

The files are the record. Whatever goes wrong here is a warning, and the sweep goes on.
"""

from __future__ import annotations

import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from tinydiffusion.analysis.rows import metrics, parameters
from tinydiffusion.cell import Cell
from tinydiffusion.errors import UsageError, first_line
from tinydiffusion.files import scrub
from tinydiffusion.measure.profiling import TABLE, TRACE
from tinydiffusion.result import Result
from tinydiffusion.sweep.folder import OUTPUTS, Sweep
from tinydiffusion.sweep.process import LOG

MAX_VALUE_LENGTH = 5_000  # MLflow cuts longer ones; result.json, an artifact, has them whole
_METRIC_COLUMNS = ("total_ms", "clip_ms", "unet_ms", "vae_ms", "peak_rss_mb", "psnr_db")
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # else one call to a dead server blocks for 4 minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "false",  # a background upload would slow the next cell
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class Store:
    uri: str
    experiment: str = "tinydiffusion"

    @classmethod
    def at(cls, uri: str | None, experiment: str = "tinydiffusion") -> Store:
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or str(OUTPUTS / "mlflow.db")
        path = uri.removeprefix("sqlite:///")
        if uri.startswith("sqlite:///") or ("://" not in uri and uri.endswith((".db", ".sqlite"))):
            uri = f"sqlite:///{Path(path).expanduser().absolute().as_posix()}"
        elif uri.startswith("file:") or ("://" not in uri and uri != "databricks"):
            raise UsageError(
                f"The tracking URI {uri} is a folder, which MLflow no longer takes. Give a .db "
                "file, a database URI or a server's http(s) address."
            )
        return cls(uri, experiment)

    @property
    def database(self) -> Path | None:
        local = self.uri.startswith("sqlite:///")
        return Path(self.uri.removeprefix("sqlite:///")) if local else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))


def table_link(address: str, ids: dict[str, str]) -> str:
    """If MLflow stops reading the saved view, this still opens the experiment's runs."""
    if not ids:
        return address
    return (
        f"{address.rstrip('/')}/#/experiments/{ids['experiment_id']}/runs"
        f"?workflowType=machine_learning&viewStateShareKey={ids['run_id']}"
    )


class Tracker:
    def __init__(
        self, store: Store | None, sweep: Sweep, cells: Sequence[Cell], warn: Callable[[str], None]
    ) -> None:
        self.store, self.sweep, self.cells, self.warn = store, sweep, cells, warn
        self.client: Any = None
        self._reachable = store is not None

    def log(self, label: str, folder: Path, result: Result) -> None:
        if not self._reachable:
            return
        with self._forgiving():
            if self.client is None:
                self._open()
            self._log_child(label, folder, result)

    def close(self, status: str) -> None:
        if not self.sweep.mlflow:
            return
        run_id = self.sweep.mlflow["run_id"]
        with self._forgiving():
            self.client.set_terminated(run_id, status)
            for name in ("results.csv", "sweep.json"):
                if (self.sweep.path / name).exists():
                    self.client.log_artifact(run_id, str(self.sweep.path / name))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from MLflow, SQLAlchemy, the HTTP client or an artifact store
            if self._reachable:
                self.warn(
                    f"warning: MLflow failed ({scrub(first_line(error))[:200]}). The sweep goes "
                    "on, and its results are kept as files."
                )
            self._reachable = False

    def _open(self) -> None:
        assert self.store is not None
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("alembic").setLevel(logging.ERROR)
        database = self.store.database
        if database:
            database.parent.mkdir(parents=True, exist_ok=True)
        # Processes that create a database or an experiment together crash.
        with FileLock(f"{database}.lock") if database else nullcontext():
            mlflow.set_tracking_uri(self.store.uri)  # traces ignore the client's own URI
            self.client = mlflow.MlflowClient(self.store.uri)
            experiment_id = self._experiment(self.store)
        models = "+".join(dict.fromkeys(cell.model for cell in self.cells))
        random = " (random weights)" * any(cell.weights == "random" for cell in self.cells)
        run_id = self.client.create_run(
            experiment_id,
            run_name=f"{models}{random} {self.sweep.path.name}",
            tags={"command": shlex.join(["tinydiffusion", *self.sweep.command])[:MAX_VALUE_LENGTH]},
        ).info.run_id
        uri = scrub(self.store.uri)
        self.sweep.mlflow = {"uri": uri, "experiment_id": experiment_id, "run_id": run_id}
        self.sweep.save()
        key = f"mlflow.sharedViewState.{run_id}"
        self.client.set_experiment_tag(experiment_id, key, json.dumps(_view(run_id)))

    def _experiment(self, store: Store) -> str:
        from mlflow.exceptions import MlflowException

        if self.client.get_experiment_by_name(store.experiment) is None:
            artifacts = store.database and (store.database.parent / "mlartifacts").as_uri()
            try:
                kind = {"mlflow.experimentKind": "custom_model_development"}
                self.client.create_experiment(store.experiment, artifacts, kind)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another machine was faster
                    raise
        return str(self.client.get_experiment_by_name(store.experiment).experiment_id)

    def _log_child(self, label: str, folder: Path, result: Result) -> None:
        from mlflow.entities import Metric, Param

        tags = {
            "mlflow.parentRunId": self.sweep.mlflow["run_id"],
            "status": result.status,
            "error": result.error,
            "warnings": " ".join(result.warnings),
            "cell_id": result.cell_id,
            "sweep": self.sweep.path.name,
            "machine": result.machine.get("id"),
            "machine_label": result.machine.get("label"),
            "cpu": result.machine.get("cpu"),
            "gpu": (result.machine.get("gpu") or {}).get("name"),
        }
        run_id = self.client.create_run(
            self.sweep.mlflow["experiment_id"],
            run_name=label,
            tags={key: value[:MAX_VALUE_LENGTH] for key, value in tags.items() if value},
        ).info.run_id
        status = "FAILED"
        try:
            now_ms = int(time.time() * 1000)
            values = [Metric(key, value, now_ms, 0) for key, value in metrics(result).items()]
            for stage, samples in result.samples_ms.items():
                values += [
                    Metric(f"samples/{stage}_ms", v, now_ms, i) for i, v in enumerate(samples)
                ]
            params = [Param(k, str(v)[:MAX_VALUE_LENGTH]) for k, v in parameters(result).items()]
            self.client.log_batch(run_id, values, params)
            for name in ("result.json", LOG, TABLE, TRACE):
                if (folder / name).exists():
                    self.client.log_artifact(run_id, str(folder / name))
            if (folder / "images").is_dir():
                self.client.log_artifacts(run_id, str(folder / "images"), "images")
            if result.status == "ok":
                self._log_waterfall(run_id, label, result)
            status = {"ok": "FINISHED", "failed": "FAILED", "unsupported": "KILLED"}[result.status]
        finally:
            self.client.set_terminated(run_id, status)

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
