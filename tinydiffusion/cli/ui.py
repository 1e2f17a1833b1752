"""`tinydiffusion ui`: MLflow's own UI on loopback, opened on a sweep's table."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tinydiffusion.cli.parser import Parser
from tinydiffusion.errors import UsageError
from tinydiffusion.files import scrub
from tinydiffusion.measure.spawn import kill_tree
from tinydiffusion.sweep.folder import OUTPUTS, Sweep
from tinydiffusion.sweep.tracking.store import Store, table_link

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
START_TIMEOUT_S = 120


def main(words: Sequence[str]) -> int:
    parser = Parser("ui", "Serve the MLflow UI on this machine alone, until Ctrl-C.")
    parser.add_argument("sweep", nargs="?", type=Path, help="a sweep's folder; default: the latest")
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT}, or any that is free")
    parser.add_argument("--uri", help="the tracking store; default: the one that the sweep used")
    args = parser.parse_args(words)
    tracked = (sweep for sweep in Sweep.all() if "run_id" in sweep.mlflow)
    sweep = Sweep.open(args.sweep) if args.sweep else next(tracked, None)
    ids = sweep.mlflow if sweep else {}
    store = Store.at(args.uri or (sweep.store_uri if sweep else None))
    if store.is_server:
        print(f"That store is a server already: {table_link(scrub(store.uri), ids)}")
        return 0
    if store.database and not store.database.exists():
        raise UsageError(
            f"There is no {store.database}. Run a sweep in this folder, or give --uri."
        )
    return _serve(store, _free_port(args.port), ids)


def _free_port(asked: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if asked is None else (asked,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise UsageError(f"Port {asked} is taken or not allowed. Choose another, or leave --port out.")


def _serve(store: Store, port: int, ids: dict[str, str]) -> int:
    address = f"http://{HOST}:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # arguments are visible to every user
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # with one worker: 450 MB, not 2.5 GB
    }
    OUTPUTS.mkdir(exist_ok=True)
    log = OUTPUTS / "ui.log"
    print("Starting MLflow...", flush=True)
    with log.open("wb") as output:
        server = subprocess.Popen(
            [*command, "--workers", "1"], env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        if _answers(server, address):
            print(f"{table_link(address, ids)}\nPress Ctrl-C to stop.", flush=True)
            server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        kill_tree(server.pid)
    print(f"error: MLflow stopped or did not start. See {log}.", file=sys.stderr)
    return 1


def _answers(server: subprocess.Popen[bytes], address: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(f"{address}/health", timeout=2).close()
        except OSError:
            time.sleep(0.3)
        else:
            return True
    return False
