"""Finds the runs in whatever the user has given: folders, files, or rows in memory."""

import os
import sys
from pathlib import Path
from typing import Any, Iterator, List, Mapping

from allennlp_clip.reporting.readers import huggingface, mlflow, table, tensorboard, wandb
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.sources import Source
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.decoding import ReportError, text_of

_BESIDE = "optimizer_*", "process_*"
_DEEPEST = 4
_LONE_LOGS = ".log", ".out", ".txt", ".jsonl", *table.SUFFIXES


def find_sources(given: Any, names: Names) -> List[Source]:
    """Returns a `Source` for each run in a path, a list of paths, or rows in memory."""
    if isinstance(given, (str, os.PathLike)):
        return _at(os.fspath(given), names)
    if not hasattr(given, "columns"):
        given = list(given)
        if not (given and all(isinstance(row, Mapping) for row in given)):
            return [source for item in given for source in find_sources(item, names)]
    return [Source("the rows", names, content=table.rows_of(given))]


def _at(given: str, names: Names) -> List[Source]:
    path = Path(given)
    if given == "-":
        return [Source("standard input", names, content=text_of(sys.stdin.buffer, "The input"))]
    try:
        if path.is_file() and path.suffix.lower() in table.SUFFIXES:
            runs = table.runs_in(path)
            return [Source(given, names, part=run) for run in runs] or [Source(given, names)]
        found = [given] if not path.is_dir() or _holds_a_run(path) else list(map(str, _below(path)))
    except (OSError, ReportError):  # Reading it will say why.
        found = []
    return [Source(name, names) for run in found or [given] for name in (run, *_beside(Path(run)))]


def _below(folder: Path, depth: int = 1) -> Iterator[Path]:
    """Yields the runs in subfolders and in MLflow's database, or else any single logs."""
    inside = sorted((child for child in folder.iterdir() if child.name[0] != "."), key=_in_order)
    found = [child for child in inside if child.name == mlflow.DATABASE]
    for subfolder in (child for child in inside if child.is_dir() and child.name != "latest-run"):
        deeper = _below(subfolder, depth + 1) if depth < _DEEPEST else ()
        found += [subfolder] if _holds_a_run(subfolder) else deeper
    yield from found or (
        child for child in inside if child.suffix in _LONE_LOGS and child.is_file()
    )


def _holds_a_run(folder: Path) -> bool:
    names = (files.LOG_NAME, huggingface.NAME, *table.USUAL_FILES, "metrics_epoch_*.json")
    patterns = (*(f"{name}*" for name in names), f"checkpoint-*/{huggingface.NAME}", "meta.json")
    is_tracked = wandb.find(folder) or mlflow.is_a_run(folder)
    return any(any(folder.glob(pattern)) for pattern in patterns) or bool(
        tensorboard.find(folder) or is_tracked
    )


def _beside(folder: Path) -> List[str]:
    """Returns the logs of a run's other optimizers."""
    below = (path for pattern in _BESIDE for path in sorted(folder.glob(pattern), key=_in_order))
    return [str(path) for path in below if files.find(path / files.LOG_NAME)]


def _in_order(path: Path) -> tuple:
    return len(path.name), path.name
