"""Keeps a step's batches, so that the examples behind a spike can be logged."""

import logging
import random
from collections import deque
from contextlib import contextmanager
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Mapping, Optional, Tuple

import numpy as np
import torch

from allennlp_clip.gradients.losses import MAX_BATCHES
from allennlp_clip.storage.log.examples import MAX_EXAMPLES, shortened
from allennlp_clip.storage.schema import PlaceState
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

Describe = Callable[[Any], Iterable[str]]

_ID_KEYS = "id", "ids", "idx", "index", "example_id", "sample_id", "sent_id", "uid"
_LONGEST_ID = 64


class Batches:
    """The batches of the step that is under way, and where they stand in their epoch."""

    def __init__(self, describe_batch: Optional[Describe]) -> None:
        self._describe_batch = describe_batch or _strings
        self._batches: Deque[Any] = deque(maxlen=MAX_BATCHES)
        self._warn_once = WarnOnce(logger)
        self.loss_count = 0
        """How many losses the step has had, which counts the batches where none is shown."""
        self.place = PlaceState()

    @property
    def count(self) -> int:
        """How many batches the step was said to have. A batch may have several losses."""
        return len(self._batches) or self.loss_count

    def add(self, batch: Any, with_text: bool) -> None:
        """Keeps a batch until the step ends, or only its ids if its text is not wanted."""
        self._batches.append(batch if with_text else only_ids(batch))

    def clear(self) -> None:
        """Forgets the batches so far."""
        self._batches.clear()
        self.loss_count = 0

    def end_step(self, epoch: Any) -> Dict[str, Any]:
        """Returns where the step's batches stood: their epoch, the first one, and how many."""
        first = self.place.batches if epoch == self.place.epoch else 0
        count = max(len(self._batches), self.loss_count, 1)
        self.place = PlaceState(epoch, None if first is None else first + count)
        self.clear()
        return {"epoch": epoch, "batch": first, "batches": count}

    def examples(self, with_text: bool) -> List[Tuple[Optional[str], Any]]:
        """Returns each example's text and id. Never raises, and leaves the random state alone."""
        try:
            if not with_text:
                return [(None, key) for batch in self._batches for key in _ids(batch, None)]
            with _random_state_kept():
                found = [pair for batch in self._batches for pair in self._described(batch)]
                return [(shortened(str(text)), key) for text, key in found[:MAX_EXAMPLES]]
        except Exception as error:
            self._warn_once("text", "Cannot turn a batch into text (%r), so it is not kept.", error)
            return []

    def _described(self, batch: Any) -> Iterable[Tuple[Any, Any]]:
        found = self._describe_batch(batch)
        texts = [found] if isinstance(found, str) else list(found)
        return zip(texts, _ids(batch, len(texts)) or [None] * len(texts))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python = random.getstate()
    numpy = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _strings(batch: Any) -> Iterable[str]:
    is_text = isinstance(batch, (list, tuple)) and all(isinstance(item, str) for item in batch)
    return batch if is_text else []


def only_ids(batch: Any) -> Dict[str, Any]:
    """
    Returns a copy of the columns of a batch that may hold its examples' ids, and nothing else.
    """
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
    """
    Returns the examples' ids, from a column or from a list of dicts such as AllenNLP's metadata.
    """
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
