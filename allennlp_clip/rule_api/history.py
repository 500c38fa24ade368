"""An exact running percentile."""

from array import array
from bisect import bisect_left, insort
from typing import Any, Iterable, List, Optional

from sortedcontainers import SortedList

_LONG = 1 << 14  # Up to here, inserting into one sorted array is the fastest way.


class History:
    """The last `size` numbers, or all of them. It may be kept in a rule's `state`."""

    __slots__ = ("_evicted", "_marked", "_sorted", "_values", "added", "size")

    def __init__(
        self, size: Optional[int] = None, values: Iterable[float] = (), added: Optional[int] = None
    ) -> None:
        given = array("d", values)
        self.size = size
        self.added = len(given) if added is None else added
        """How many numbers it has ever been given."""
        self._values = given[-size:] if size else given
        self._sorted: Any = None  # Until it is needed. A resume reads a history several times.
        self._marked = self.added
        self._evicted: Optional[List[float]] = None

    def __len__(self) -> int:
        return min(len(self._values), self.size or len(self._values))

    @property
    def values(self) -> "array[float]":
        """Oldest first."""
        return self._values[len(self._values) - len(self) :]

    def add(self, value: float) -> None:
        ordered = self._sorted or self._sort()
        if len(ordered) == self.size:
            self._evict()
        self._values.append(value)
        self.added += 1
        if type(ordered) is not array:
            ordered.add(value)
        elif len(ordered) < _LONG:
            insort(ordered, value)
        else:
            self._sorted = SortedList([*ordered, value])

    def percentile(self, percent: float) -> float:
        """Interpolates linearly between neighbours, as `numpy.percentile` does."""
        ordered = self._sorted or self._sort()
        rank = (len(ordered) - 1) * (percent / 100)
        below = int(rank)
        fraction = rank - below
        if fraction == 0:
            return ordered[below]
        low, high = ordered[below], ordered[below + 1]
        if fraction < 0.5:  # Working from the nearer end keeps the result between the two.
            return low + (high - low) * fraction
        return high - (high - low) * (1 - fraction)

    def mark(self) -> None:
        """Notes the point that `roll_back` returns to, without copying anything."""
        self._marked, self._evicted = self.added, []

    def roll_back(self) -> None:
        evicted, new = self._evicted or [], self.added - self._marked
        everything = [*evicted, *self.values]
        self.__init__(self.size, everything[: len(everything) - new], self._marked)  # type: ignore[misc]

    def _sort(self) -> Any:
        values = self.values
        self._sorted = SortedList(values) if len(values) > _LONG else array("d", sorted(values))
        return self._sorted

    def _evict(self) -> None:
        count = len(self._sorted)
        oldest = self._values[-count]
        if type(self._sorted) is array:
            del self._sorted[bisect_left(self._sorted, oldest)]
        else:
            self._sorted.remove(oldest)
        if self._evicted is not None:
            self._evicted.append(oldest)
        if len(self._values) > 2 * count:  # Dropping old numbers in bulk keeps this O(1).
            del self._values[:-count]
