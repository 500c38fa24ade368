"""Reads what one path holds: our step log, joined with whatever a framework or a tracker wrote."""

import json
from pathlib import Path
from typing import Any, List, Optional

from allennlp_clip.diagnosis.series import Series
from allennlp_clip.reporting.readers import (
    allennlp,
    console,
    huggingface,
    lightning,
    lines,
    mlflow,
    table,
    tensorboard,
    wandb,
)
from allennlp_clip.reporting.readers.names import Names, is_higher_better, short_name
from allennlp_clip.reporting.run import Checkpoint, Metric, Run, flattened
from allennlp_clip.reporting.selection import select
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.decoding import ReportError, read_text
from allennlp_clip.storage.log.reader import LogReader, NoStepsError
from allennlp_clip.storage.log.redaction import redact


class Source:
    """
    A path that can be read again and again. `part` names one of several runs in a file. `content`
    is a console's text, or rows, where there is no file.
    """

    def __init__(
        self,
        given: str,
        names: Optional[Names] = None,
        part: Optional[str] = None,
        content: Any = None,
    ) -> None:
        self._path = Path(given)
        self._name = part or given
        self._part, self._content = part, content
        self._names = names or Names()
        self._reader = LogReader(given)

    def read(self) -> List[Run]:
        """Returns its runs as they now are. There are several if a file holds several jobs."""
        path = self._path
        try:
            if path.suffix == ".db" and path.is_file():
                return self._read_database()
            run = Run(self._name, path if path.is_dir() else path.parent)
            is_ours = path.name.startswith(Path(files.LOG_NAME).stem)
            if isinstance(self._content, str):
                self._read_console(self._content, run)
            elif self._content is not None:
                table.add_rows(self._content, run)
            elif path.is_file() and not (is_ours or files.is_ours(path)):
                self._read_file(run)
            else:
                return self._read_folder(run)
            run.settings = redact(run.settings)
            return select(run, self._names)
        except OSError as error:
            raise ReportError(f"Cannot read {error.filename or path}: {error.strerror}.") from None

    def _read_database(self) -> List[Run]:
        runs = [run for run in mlflow.read_database(self._path) if run.rows.count]
        if not runs:
            raise NoStepsError(f"{self._path} has no run with metrics.")
        for run in runs:
            run.settings = redact(run.settings)
        return [job for run in runs for job in select(run, self._names)]

    def _read_file(self, run: Run) -> None:
        """Reads another tool's file, with the reader that its name calls for."""
        path = self._path
        suffix = self._path.suffix.lower()
        if tensorboard.MARK in path.name:
            _read_checkpoints(run)
            tensorboard.read([path], run)
        elif suffix == ".wandb":
            wandb.read(path, run)
        elif suffix in table.SUFFIXES:
            _read_checkpoints(run)
            table.read(path, run, self._names.step, self._part)
        elif path.name == huggingface.NAME:
            huggingface.read_state(huggingface.parse(path), run)
        elif suffix in (".json", ".jsonl"):
            self._read_json(read_text(path), run)
        else:
            self._read_console(read_text(path), run)

    def _read_json(self, text: str, run: Run) -> None:
        """Reads a Trainer's state, a list of rows, a dict of columns, or one object a line."""
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):  # It may have one object on each line.
            self._read_console(text, run)
            return
        if huggingface.is_a_state(found):
            huggingface.read_state(found, run)
        elif isinstance(found, list):
            table.add_rows((row for row in found if isinstance(row, dict)), run)
        elif isinstance(found, dict):  # Keras's history has a list for each metric.
            columns = {name: found[name] for name in found if isinstance(found[name], list)}
            table.add_rows((dict(zip(columns, row)) for row in zip(*columns.values())), run)

    def _read_console(self, text: str, run: Run) -> None:
        if " - allennlp." not in text or not allennlp.read_console(text, run):
            console.read(text, run, self._names)
        elif not run.finished:
            errors = [line.error for line in lines.read(text[-10_000:]) if line.error]
            run.error = redact(errors[-1]) if errors else None

    def _read_folder(self, run: Run) -> List[Run]:
        """Reads our step log if there is one, and adds what a framework wrote beside it."""
        try:
            run.log = self._reader.read()
        except NoStepsError:
            if self._path.is_dir():
                _read_our_ending(run)
                self._read_other_files(run)
            if not run.rows.count and run.framework != "huggingface":
                raise
            return select(run, self._names)
        summary = _read_our_ending(run)
        try:
            self._read_other_files(run)
        except ReportError as problem:
            run.unreadable.append(str(problem))
        stated = run.log.noted("framework").values()
        run.framework = str(next(iter(stated), run.framework or "torch"))
        (run,) = select(run, self._names)
        if run.validation is None:
            _take_last_score(run, summary)
        return [run]

    def _read_other_files(self, run: Run) -> None:
        """Reads the files of the first framework or tracker that the folder has."""
        folder, ending = run.folder, (run.finished, run.error)
        if allennlp.is_its_folder(folder):
            allennlp.read_folder(run)
            return
        if folder.name.startswith("checkpoint-") and (folder / huggingface.NAME).is_file():
            huggingface.read_state(huggingface.parse(folder / huggingface.NAME), run)
            return
        if huggingface.is_its_folder(folder):
            huggingface.read_folder(run)
            return
        _read_checkpoints(run)
        tables = [folder / name for name in table.USUAL_FILES if (folder / name).is_file()]
        tracked = wandb.find(folder)
        printed = folder / "files" / "output.log"
        if tables:
            table.read(tables[0], run, self._names.step)
        elif mlflow.is_a_run(folder):
            mlflow.read_folder(run)
        elif tracked is not None:
            wandb.read(tracked, run)
            if not run.rows.count and printed.is_file():
                self._read_console(read_text(printed), run)
        elif events := tensorboard.find(folder):
            tensorboard.read(events, run)
        run.settings = redact(run.settings)
        if run.log is not None:
            run.finished, run.error = ending


def _read_our_ending(run: Run) -> dict:
    """Reads how a run with a block has ended. Returns its summary, if it has finished."""
    error_file = run.folder / files.ERROR_NAME
    run.error = redact(read_text(error_file).strip()) if error_file.is_file() else None
    summary = redact(files.json_object(run.folder / files.SUMMARY_NAME))
    run.finished = run.error is None and bool(summary)
    run.settings = flattened(summary["settings"]) if summary.get("settings") else {}
    if isinstance(summary.get("higher_is_better"), bool):
        run.monitor = f"{'+' if summary['higher_is_better'] else '-'}{summary.get('metric')}"
    return summary


def _take_last_score(run: Run, summary: dict) -> None:
    """Takes the one score in our summary, for a run whose framework has logged none."""
    name = str(summary.get("metric"))
    value = summary.get("score")
    if isinstance(value, (int, float)):
        is_higher = summary.get("higher_is_better", is_higher_better(name))
        last = Series.of({run.last_step: value if abs(value) < 1e300 else float("inf")})
        if short_name(name) == "loss":
            run.validation_loss = Metric("loss", False, last)
        else:
            run.score = Metric(short_name(name), bool(is_higher), last)


def _read_checkpoints(run: Run) -> None:
    """Finds Lightning's or DeepSpeed's checkpoints, and whatever else their folder states."""
    lightning.read_folder(run)
    tags = {path.name[len("global_step") :]: path for path in run.folder.glob("global_step*")}
    found = sorted(Checkpoint(int(step), path) for step, path in tags.items() if step.isdigit())
    if found and run.framework is None:
        run.framework = "deepspeed"
        last = run.log.step[-1] if run.log else float("inf")
        run.checkpoints = [checkpoint for checkpoint in found if checkpoint.step <= last]
