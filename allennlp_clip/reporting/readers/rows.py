"""What every reader gives: named numbers, row by row, in the order in which they were written."""

import math
from array import array
from typing import Any, Dict, List, Mapping, Tuple

import numpy as np

from allennlp_clip.diagnosis.series import EMPTY_SERIES, Series

BAR, BAR_TOTAL = "the progress bar", "the progress bar's total"
"""The names of the two numbers in a count such as 12/400."""

_MAX_NAMES_LEFT_OUT = 100
_LARGEST = 1e300  # Arithmetic on anything larger would overflow.


class Rows:
    """The rows of a log, kept as columns so that a long log is small."""

    def __init__(self) -> None:
        self.count = 0
        self._columns: Dict[str, Tuple["array[int]", "array[float]"]] = {}
        self.names_left_out: Dict[str, None] = {}
        self.is_console = False
        """Whether it is console output, where a count that goes back is no proof of a resume."""
        self.first_step = 1
        """The number that the tool gives to a run's first step."""
        self.restarts: List[int] = []
        """The rows before which the log says that the program has started again."""
        self.endings: Dict[int, str] = {}
        """By the row that follows it, each error, or "" for a finished run."""
        self.unparsed: List[int] = []
        """The rows before which a line names the loss, but has no number for it."""

    def add(self, values: Mapping[str, Any]) -> None:
        """Adds a row. Values that are not numbers are passed over."""
        for name, value in values.items():
            if type(value) is float or _is_a_number(value):
                column = self._columns.get(name) or self._new_column(name)
                column[0].append(self.count)
                column[1].append(value if -_LARGEST < value < _LARGEST else math.inf)
        self.count += 1

    def leave_out(self, name: str) -> None:
        """Notes the name of a metric that is not kept."""
        if len(self.names_left_out) < _MAX_NAMES_LEFT_OUT:
            self.names_left_out[name] = None

    @property
    def sizes(self) -> Dict[str, int]:
        """How many values each column has."""
        return {name: len(column[0]) for name, column in self._columns.items()}

    def column(self, name: str) -> Series:
        """Returns a column as a series whose steps are the numbers of its rows."""
        if name not in self._columns:
            return EMPTY_SERIES
        return Series(*map(np.array, self._columns[name]))

    def _new_column(self, name: str) -> Tuple["array[int]", "array[float]"]:
        return self._columns.setdefault(name, (array("q"), array("d")))


def _is_a_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)
