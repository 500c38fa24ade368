"""Reads the scalars in TensorBoard's event files, through TensorBoard's own library."""

from pathlib import Path
from typing import Any, Iterator, List, Sequence

from allennlp_clip.reporting.readers.log import Log, is_validation
from allennlp_clip.storage.log.files import ReportError

MARK = "tfevents"

_FRAME = 16  # The bytes around each record.


def find(folder: Path) -> List[Path]:
    """Finds the event files in a folder, or where Keras and AllenNLP keep theirs."""
    places = ["", *(f"{log}{kind}/" for log in ("", "log/") for kind in ("train", "validation"))]
    return [path for place in places for path in sorted(folder.glob(f"{place}*{MARK}*"))]


def read(paths: Sequence[Path], framework: str) -> Log:
    """Reads the scalars in some event files."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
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
        size, sizes = path.stat().st_size, [0]
        for record in RawEventFileLoader(str(path)).Load():
            sizes.append(len(record) + _FRAME)
            event = Event.FromString(record)
            for value in event.summary.value:
                is_apart = path.parent.name == "validation" and not is_validation(value.tag)
                for number in scalars(value):
                    log.add("validation_" * is_apart + value.tag, event.step + first, number)
        # The library stops at damage without a word. One record may still be being written.
        if size - sum(sizes) > max(sizes) > 0:
            raise ReportError(f"{path} is damaged at byte {sum(sizes)}, and cannot be read on.")
    log.names["step"] = "step"
    log.figures.pop("train/train_loss", None)  # Hugging Face's mean over the whole run.
    if not log.figures:
        raise ReportError(f"{paths[0]} holds no scalars: it is empty, damaged or of another kind.")
    return log
