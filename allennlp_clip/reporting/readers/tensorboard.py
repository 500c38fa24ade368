"""Reads the scalars in TensorBoard's event files, through TensorBoard's own library."""

from pathlib import Path
from typing import Any, Iterator, List, Sequence

from allennlp_clip.reporting.readers.log import Log, is_validation
from allennlp_clip.runlog.files import ReportError

MARK = "tfevents"


def find(folder: Path) -> List[Path]:
    """In the folder, or where Keras and AllenNLP keep those of training and validation."""
    places = ["", *(f"{log}{kind}/" for log in ("", "log/") for kind in ("train", "validation"))]
    return [path for place in places for path in sorted(folder.glob(f"{place}*{MARK}*"))]


def read(paths: Sequence[Path], framework: str) -> Log:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise ReportError(
            f"Reading {paths[0]} needs TensorBoard: pip install tensorboard"
        ) from None

    def scalars(value: Any) -> Iterator[float]:
        if value.HasField("simple_value"):
            yield value.simple_value
        elif value.HasField("tensor"):
            numbers = make_ndarray(value.tensor)
            if numbers.size == 1 and numbers.dtype.kind == "f":
                yield numbers.item()

    log, first = Log(framework), int(framework == "lightning")  # Lightning counts from 0.
    for path in paths:
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                is_apart = path.parent.name == "validation" and not is_validation(value.tag)
                for number in scalars(value):
                    log.add("validation_" * is_apart + value.tag, event.step + first, number)
    log.figures.pop("train/train_loss", None)  # Hugging Face's mean over the whole run.
    if not log.figures:
        raise ReportError(f"{paths[0]} holds no scalars: it is empty, damaged or of another kind.")
    return log
