"""What the loop has shown of the step that is under way: its losses and its batches."""

import logging
import random
from collections import deque
from contextlib import contextmanager
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Mapping, Optional, Tuple

import numpy as np
import torch

from allennlp_clip.gradients.losses import BatchLosses
from allennlp_clip.storage.log.examples import MOST_EXAMPLES, shortened
from allennlp_clip.storage.schema import PlaceState

logger = logging.getLogger(__name__)

Describe = Callable[[Any], Iterable[str]]

_ID_KEYS = "id", "ids", "idx", "index", "example_id", "sample_id", "sent_id", "uid"
_LONGEST_ID = 64
MOST_BATCHES = 1024  # More than anyone accumulates. It bounds a loop that never steps.


class Batches:
    def __init__(self, describe_batch: Optional[Describe]) -> None:
        self.describe_batch = describe_batch or _strings
        self._losses = BatchLosses()
        self._batches: Deque[Any] = deque(maxlen=MOST_BATCHES)
        self._describe_has_failed = False
        self._loss_count = 0
        self.place = PlaceState()

    def add_loss(self, loss: Any) -> None:
        if len(self._losses) == MOST_BATCHES:
            self._losses = BatchLosses([sum(self._losses)])
        if isinstance(loss, torch.Tensor):  # A CUDA graph refills one tensor for every batch.
            loss = loss.detach().to(torch.float32, copy=True)
        self._losses.append(loss)
        self._loss_count += 1

    def add_batch(self, batch: Any, with_text: bool) -> None:
        self._batches.append(batch if with_text else only_ids(batch))

    def take_losses(self) -> BatchLosses:
        losses, self._losses = self._losses, BatchLosses()
        return losses

    def clear(self) -> None:
        self.take_losses()
        self._batches.clear()
        self._loss_count = 0

    def end_step(self, epoch: Any) -> Dict[str, Any]:
        """Returns where the step's batches stood: their epoch, the first one, and how many."""
        first = self.place.batches if epoch == self.place.epoch else 0
        count = max(len(self._batches), self._loss_count, 1)
        self.place = PlaceState(epoch, None if first is None else first + count)
        self.clear()
        return {"epoch": epoch, "batch": first, "batches": count}

    def examples(self, with_text: bool) -> List[Tuple[Optional[str], Any]]:
        """Each one's text and id. That is never worth a run, nor a change to its random numbers."""
        try:
            if not with_text:
                return [(None, key) for batch in self._batches for key in _ids(batch, None)]
            with _random_state_kept():
                found = [pair for batch in self._batches for pair in self._described(batch)]
                return [(shortened(str(text)), key) for text, key in found[:MOST_EXAMPLES]]
        except Exception as error:
            if not self._describe_has_failed:
                logger.warning("Cannot turn a batch into text (%r), so it is not kept.", error)
            self._describe_has_failed = True
            return []

    def _described(self, batch: Any) -> Iterable[Tuple[Any, Any]]:
        found = self.describe_batch(batch)
        texts = [found] if isinstance(found, str) else list(found)
        return zip(texts, _ids(batch, len(texts)) or [None] * len(texts))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _strings(batch: Any) -> Iterable[str]:
    is_text = isinstance(batch, (list, tuple)) and all(isinstance(each, str) for each in batch)
    return batch if is_text else []


def only_ids(batch: Any) -> Dict[str, Any]:
    """A copy of the columns of a batch that may hold its examples' ids, and nothing else."""
    table = batch if isinstance(batch, Mapping) else {"rows": batch}
    kept: Dict[str, Any] = {}
    for key, column in table.items():
        if _is_a_list_of_dicts(column):
            kept[key] = [{name: row[name] for name in _ID_KEYS if name in row} for row in column]
        elif key in _ID_KEYS and not isinstance(column, torch.Tensor):
            kept[key] = column
        elif key in _ID_KEYS and column.dim() == 1:  # It may be a view of something large.
            kept[key] = column.clone()
    return kept


def _is_a_list_of_dicts(column: Any) -> bool:
    return (
        isinstance(column, list)
        and bool(column)
        and all(isinstance(row, Mapping) for row in column)
    )


def _ids(batch: Any, count: Optional[int]) -> List[Any]:
    """From a column of the batch, or from a list of dicts such as AllenNLP's metadata."""
    table = batch if isinstance(batch, Mapping) else {"rows": batch}
    columns = [table[key] for key in _ID_KEYS if key in table]
    if count is None and isinstance(table.get("ids"), torch.Tensor):  # They may be of tokens.
        columns = [column for column in columns if column is not table["ids"]]
    for rows in table.values():
        if _is_a_list_of_dicts(rows):
            columns += [[row.get(key) for row in rows] for key in _ID_KEYS if key in rows[0]]
    for column in columns:
        values = column.tolist() if hasattr(column, "tolist") else column
        is_whole = isinstance(values, (list, tuple)) and count in (len(values), None)
        if is_whole and all(type(value) in (int, str) for value in values):
            return [value if isinstance(value, int) else value[:_LONGEST_ID] for value in values]
    return []
