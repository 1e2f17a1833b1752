"""MLflow's server with one more page, for `mlflow server --app-name tinydiffusion`.

The UI applies a shared view once, and drops its columns on a reload. What it does keep is the view
in the browser's local storage, which only a page of the same origin can write.
"""

from __future__ import annotations

import re
from urllib.parse import urlencode

from flask import abort, render_template_string
from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import app

from tinydiffusion.sweep.tracking.views import runs_route, search_of, view

__all__ = ["app"]

_PAGE = """<!doctype html><title>MLflow</title><script>
try {
  for (const [key, value] of Object.entries({{ stored|tojson }}))
    localStorage.setItem(key, JSON.stringify(value));
} finally { location.replace({{ target|tojson }}); }
</script>"""
_PREFERENCES = {
    "mlflow.workflowType_v1": "machine_learning",  # or a cell's page leads back to GenAI's table
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,  # or its panel covers the stages
}


def _open_table(experiment_id: int, run_id: str | None = None) -> str:
    if run_id is not None and not re.fullmatch(r"[0-9a-f]{32}", run_id):
        abort(404)
    state = view(run_id)
    key = f'MLflowLocalStorage-1.1-ExperimentPage-["{experiment_id}"]-ReactComponentState'
    return render_template_string(
        _PAGE,
        stored=_PREFERENCES | {key: state},
        target=f"{runs_route(str(experiment_id))}&{urlencode(search_of(state))}",
    )


flask_app.add_url_rule("/sweeps/<int:experiment_id>", view_func=_open_table)
flask_app.add_url_rule("/sweeps/<int:experiment_id>/<run_id>", view_func=_open_table)
