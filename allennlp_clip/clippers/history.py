"""An exact running percentile."""

from collections import deque
from typing import Deque, Iterable, Optional

from sortedcontainers import SortedList


class History:
    """The last `size` numbers, or all of them. Adding one or taking a percentile is O(log n)."""

    def __init__(self, size: Optional[int], values: Iterable[float] = ()) -> None:
        self.values: Deque[float] = deque(values, maxlen=size)
        self._sorted = SortedList(self.values)

    def add(self, value: float) -> None:
        if len(self.values) == self.values.maxlen:
            self._sorted.remove(self.values[0])
        self.values.append(value)
        self._sorted.add(value)

    def percentile(self, percent: float) -> float:
        """Interpolates linearly between neighbours, as `numpy.percentile` does."""
        below, fraction = divmod((len(self.values) - 1) * (percent / 100), 1)
        if fraction == 0:
            return self._sorted[int(below)]
        low, high = self._sorted[int(below) : int(below) + 2]
        if fraction < 0.5:  # Working from the nearer end keeps the result between the two.
            return low + (high - low) * fraction
        return high - (high - low) * (1 - fraction)
