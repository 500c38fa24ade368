"""Reads the scalars in TensorBoard's event files, through TensorBoard's own library."""

import heapq
from itertools import groupby
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence, Tuple

from allennlp_clip.reporting.readers.names import is_validation
from allennlp_clip.reporting.run import Run
from allennlp_clip.storage.log.files import ReportError

MARK = "tfevents"

_FRAME = 16  # The bytes around each record.
_DEEPSPEED_LOSS = "Train/Samples/train_loss"

Row = Dict[str, float]


def find(folder: Path) -> List[Path]:
    """Finds the event files in a folder, or where Keras and AllenNLP keep theirs."""
    places = ["", *(f"{log}{kind}/" for log in ("", "log/") for kind in ("train", "validation"))]
    return [path for place in places for path in sorted(folder.glob(f"{place}*{MARK}*"))]


def read(paths: Sequence[Path], run: Run) -> None:
    """Adds the scalars in some event files to a run."""
    rows = list(rows_in(paths, run.unreadable))
    if not rows:
        raise ReportError(f"{paths[0]} holds no scalars: it is empty, damaged or of another kind.")
    if any(_DEEPSPEED_LOSS in row for row in rows):
        run.framework = "deepspeed"
        _count_steps_for_samples(rows)
    elif any("train/epoch" in row for row in rows) and any("train/loss" in row for row in rows):
        run.framework = "huggingface"
    for row in rows:
        if "train/train_loss" in row and run.framework == "huggingface":  # The whole run's mean.
            run.rows.endings[run.rows.count] = ""
        else:
            # An epoch is a scalar of its own, and may come before or after the loss.
            run.rows.add({tag: row[tag] for tag in row if not tag.endswith("epoch") or "_" in tag})


def rows_in(paths: Sequence[Path], unreadable: List[str]) -> Iterator[Row]:
    """Yields each event's step and scalars, by time. Any damage is added to `unreadable`."""
    folders = [list(own) for _, own in groupby(paths, key=lambda path: path.parent)]
    streams = [(event for path in own for event in _events(path, unreadable)) for own in folders]
    return (row for _, row in heapq.merge(*streams, key=lambda event: event[0]))


def _events(path: Path, unreadable: List[str]) -> Iterator[Tuple[Tuple[float, int], Row]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise ReportError(f"Reading {path} needs TensorBoard: pip install tensorboard") from None

    def scalars(value: Any) -> Iterator[float]:
        if value.HasField("simple_value"):
            yield value.simple_value
        elif value.HasField("tensor"):
            numbers = make_ndarray(value.tensor)
            if numbers.size == 1 and numbers.dtype.kind == "f":
                yield numbers.item()

    size = path.stat().st_size
    done = 0
    largest = 0
    for record in RawEventFileLoader(str(path)).Load():
        done = done + len(record) + _FRAME
        largest = max(largest, len(record) + _FRAME)
        event = Event.FromString(record)
        row = {}
        for value in event.summary.value:
            is_apart = path.parent.name == "validation" and not is_validation(value.tag)
            tag = value.tag.replace("epoch_", "", 1) if value.tag[:6] == "epoch_" else value.tag
            for number in scalars(value):
                row[f"validation_{tag}" if is_apart else tag] = number
        if row:
            yield (event.wall_time, event.step), {**row, "step": event.step}
    # The library stops at damage without a word. One record may still be being written.
    if size - done > largest > 0:
        unreadable.append(f"{path} is damaged at byte {done}, and cannot be read on.")


def _count_steps_for_samples(rows: List[Row]) -> None:
    """DeepSpeed counts samples: those before a step for its loss, and those after it otherwise."""
    samples = sorted({row["step"] for row in rows})
    batch = min((later - earlier for earlier, later in zip(samples, samples[1:])), default=1)
    for row in rows:
        row["step"] = row["step"] // batch + (_DEEPSPEED_LOSS in row)
