"""Reads runs from either of MLflow's stores, through MLflow's own client."""

import logging
import os
import shutil
import tempfile
from contextlib import contextmanager
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, Iterator, List
from unittest.mock import patch

from allennlp_clip.reporting.readers.lightning import as_number
from allennlp_clip.reporting.run import Run
from allennlp_clip.storage.log.decoding import ReportError, read_text

DATABASE = "mlflow.db"

_ENVIRONMENT = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
_MAX_RUNS = 1000


def is_a_run(folder: Path) -> bool:
    """Returns whether a folder is a run in MLflow's file store."""
    return (folder / "meta.yaml").is_file() and (folder / "metrics").is_dir()


def read_folder(run: Run) -> None:
    """Reads a run of the file store, even if it has been copied out of that."""
    import yaml

    with _client_of_a_copy(run.folder) as (client_for, store):
        meta = yaml.load(read_text(run.folder / "meta.yaml"), yaml.BaseLoader)
        copy = store / Path(meta["experiment_id"]).name / Path(meta["run_id"]).name
        shutil.copytree(run.folder, copy, ignore=shutil.ignore_patterns("artifacts"))
        for name in ("artifacts", "params"):  # Without them, the client does not see the run.
            (copy / name).mkdir(exist_ok=True)
        client = client_for(store.as_uri())
        _read(client, client.get_run(meta["run_id"]), run)


def read_database(path: Path) -> List[Run]:
    """Reads the runs in a database, oldest first."""
    runs = []
    with _client_of_a_copy(path) as (client_for, store):
        for part in path.parent.glob(f"{path.name}*"):  # The latest writes may be in a journal.
            shutil.copyfile(part, store / part.name)
        client = client_for(f"sqlite:///{store / path.name}")
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        for found in reversed(client.search_runs(experiments, max_results=_MAX_RUNS)):
            runs.append(Run(found.info.run_name or found.info.run_id, path.parent))
            _read(client, found, runs[-1])
    return runs


@contextmanager
def _client_of_a_copy(path: Path) -> Iterator[Any]:
    """Yields the client's class and a folder for a copy, since the client writes to its store."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, _ENVIRONMENT):
        try:
            client = import_module("mlflow.tracking").MlflowClient
        except ImportError:
            raise ReportError(f"Reading {path} needs MLflow: pip install mlflow") from None
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        try:
            yield client, Path(folder)
        except Exception as error:  # Each store and each version has errors of its own.
            raise ReportError(f"MLflow cannot read {path}: {error!s:.300}") from None


def _read(client: Any, found: Any, run: Run) -> None:
    run.settings = {key: as_number(value) for key, value in found.data.params.items()}
    run.finished = found.info.status == "FINISHED"
    if found.info.status in ("FAILED", "KILLED"):
        run.error = f"MLflow has its status as {found.info.status}."
    histories = (client.get_metric_history(found.info.run_id, key) for key in found.data.metrics)
    points = sorted((p for history in histories for p in history), key=lambda p: p.timestamp)
    for _, together in groupby(points, key=lambda point: point.timestamp):
        for point in sorted(together, key=lambda point: point.step):
            if point.key != "epoch":  # It may come before or after the loss of its step.
                run.rows.add({"step": point.step, point.key: point.value})
