"""An exact running percentile."""

import math
from array import array
from bisect import bisect_left, insort
from typing import Iterable, List, Optional

import numpy as np

_MIN_MARGIN = 128  # So a short history is all in the band.


class History:
    """
    The last `size` numbers, or all of them. It may be kept in a rule's `state`.

    Only a band of numbers around the percentiles that are asked for is kept in order. Most new
    numbers fall outside it, and are merely counted. When a percentile leaves the band, a new band
    is picked.
    """

    __slots__ = (
        *("size", "added", "_values", "_marked", "_evicted"),
        *("_band", "_floor", "_ceiling", "_below", "_longest", "_asked"),
    )

    def __init__(
        self, size: Optional[int] = None, values: Iterable[float] = (), added: Optional[int] = None
    ) -> None:
        given = array("d", values)
        self.size = size
        self.added = len(given) if added is None else added
        """How many numbers it has ever been given."""
        self._values = given[-size:] if size else given
        self._marked = self.added
        self._evicted: Optional[List[float]] = None
        self._asked = 1.0, 0.0  # The lowest and the highest percentile so far, as shares.
        self._drop_band()

    def __len__(self) -> int:
        return min(len(self._values), self.size or len(self._values))

    @property
    def values(self) -> "array[float]":
        """The numbers, oldest first."""
        return self._values[len(self._values) - len(self) :]

    def add(self, value: float) -> None:
        """Adds a number, and drops the oldest if there are more than `size`."""
        if self.size and len(self._values) >= self.size:
            self._evict(self.size)
        self._values.append(value)
        self.added += 1
        if value < self._floor:
            self._below += 1
        elif value <= self._ceiling:
            insort(self._band, value)
            if len(self._band) > self._longest:
                self._drop_band()

    def percentile(self, percent: float) -> float:
        """Interpolates linearly between neighbours, as `numpy.percentile` does."""
        count = len(self._values)
        if self.size and count > self.size:
            count = self.size
        rank = (count - 1) * (percent / 100)
        fraction = rank % 1
        at = int(rank) - self._below
        if at < 0 or at + (fraction > 0) >= len(self._band):
            self._pick_band(percent / 100)
            at = int(rank) - self._below
        low = self._band[at]
        if not fraction:
            return low
        high = self._band[at + 1]
        if fraction < 0.5:  # Working from the nearer end keeps the result between the two.
            return low + (high - low) * fraction
        return high - (high - low) * (1 - fraction)

    def mark(self) -> None:
        """Notes the point that `roll_back` returns to, without copying anything."""
        self._marked, self._evicted = self.added, []

    def roll_back(self) -> None:
        """Forgets every number since `mark`, and brings back those that they pushed out."""
        everything = array("d", self._evicted or ()) + self.values
        kept = everything[: len(everything) - (self.added - self._marked)]
        self.__init__(self.size, kept, self._marked)  # type: ignore[misc]

    def _drop_band(self) -> None:
        self._band = array("d")
        self._floor = -math.inf
        self._ceiling = math.nan
        self._below = self._longest = 0

    def _pick_band(self, share: float) -> None:
        """
        Sorts the numbers around the percentiles that have been asked for.

        The margin grows as √n, which shares the cost between inserting and picking again.
        """
        if not self._values:
            raise IndexError("An empty History has no percentile.")
        self._asked = lowest, highest = min(self._asked[0], share), max(self._asked[1], share)
        numbers = np.asarray(self.values)  # A copy, which may be reordered.
        numbers[np.isnan(numbers)] = math.inf
        last = len(numbers) - 1
        margin = max(_MIN_MARGIN, 4 * math.isqrt(len(numbers)))
        start = max(0, int(last * lowest) - margin)
        end = min(last, int(last * highest) + margin)
        numbers.partition([start, end])
        self._floor = float(numbers[start]) if start else -math.inf
        self._ceiling = float(numbers[end]) if end < last else math.inf
        band = np.sort(numbers[(numbers >= self._floor) & (numbers <= self._ceiling)])
        self._band, self._below = array("d", band.tobytes()), int((numbers < self._floor).sum())
        self._longest = 2 * (len(band) + margin)

    def _evict(self, size: int) -> None:
        oldest = self._values[-size]
        if oldest < self._floor:
            self._below -= 1
        elif oldest <= self._ceiling:
            del self._band[bisect_left(self._band, oldest)]
        if self._evicted is not None:
            self._evicted.append(oldest)
        if len(self._values) > 2 * size:  # Dropping old numbers in bulk keeps this O(1).
            del self._values[:-size]
