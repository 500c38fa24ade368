"""One optimizer step's gradients, unscaled once and measured once."""

import math
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from allennlp_clip.amp import Scaling
from allennlp_clip.gradients import norms, units, writes
from allennlp_clip.gradients.exchange import exchange
from allennlp_clip.gradients.memory import Blocks
from allennlp_clip.gradients.parameters import Names, collect
from allennlp_clip.gradients.sharding import Engine, find_sharding


class Step:
    """
    Holds the cache of per-parameter norms. Methods take positions in `names`, and must run
    under `torch.no_grad()`. Building a `Step` changes no gradient's value; `prepare` unscales.
    """

    def __init__(
        self,
        parameters: Any,
        optimizer: Optional[Optimizer] = None,
        scaler: Any = None,
        engine: Optional[Engine] = None,
    ) -> None:
        found = collect(parameters, optimizer)
        self.all_names = found.names
        self.named = found.named
        self.names: Names = found.names
        self.parameters = found.tensors
        self.unlisted = found.unlisted
        self._foreign = [found.tensors[i] for i in found.foreign]
        if found.foreign:
            owned = sorted(set(range(len(found.names))).difference(found.foreign))
            self.names = tuple(found.names[i] for i in owned)
            self.parameters = [found.tensors[i] for i in owned]
        self.everything = range(len(self.names))
        self.sharding = find_sharding(self.names, self.parameters, engine)
        self.scaling = Scaling(scaler, optimizer)
        self.prepared = False

    def __iter__(self) -> Iterator[Tuple[str, Tensor]]:
        return zip(self.names, self.parameters)

    def prepare(self, orders: Iterable[float], factor: float = 1.0) -> None:
        """Unscales, multiplies by `factor` and names the norm types that will be asked for."""
        self._blocks = Blocks(self.parameters, [*self._foreign, *self.unlisted])
        self.overflow = self.scaling.unscale(self.parameters, self._blocks, self.unlisted)
        self.present: Sequence[int] = self._blocks.present
        # On one CPU, `clamp` can look for a peak and stop early. Elsewhere that would cost a
        # host transfer or an all-reduce, so peaks are measured with the norms.
        self._lazy_peaks = self.sharding is None and self._blocks.on_cpu()
        self._orders = sorted(set(orders) - ({norms.PEAK} if self._lazy_peaks else set()))
        self._norms: Dict[float, List[float]] = {}
        self._stale: Set[int] = set()
        self.prepared = True
        if factor != 1:
            self.scale(self.everything, factor)
        self._measure(self.everything, self._orders)

    def norms(self, positions: Sequence[int], order: float) -> List[float]:
        if order not in self._norms:
            self._orders.append(order)
            self._measure(self.everything, [order])
        if self._stale and not self._stale.isdisjoint(positions):
            self._measure(sorted(self._stale), self._orders)
            self._stale.clear()
        known = self._norms[order]
        return known if positions is self.everything else [known[i] for i in positions]

    def norm(self, positions: Sequence[int], order: float) -> float:
        return norms.combine(self.norms(positions, order), order)

    def largest(self, order: float) -> Optional[str]:
        """The parameter with the largest norm, or one whose norm is not finite."""
        known = self.norms(self.everything, order)
        if math.isnan(sum(known)):
            return next(name for name, n in zip(self.names, known) if not math.isfinite(n))
        most = max(known)
        return self.names[known.index(most) if most else self.present[0]] if self.present else None

    def scale(self, positions: Sequence[int], factor: float) -> None:
        self._blocks.separate()
        for kind in self._blocks.kinds(positions):
            writes.multiply(self._blocks.at(kind), factor)
        for known in self._norms.values():
            if positions is self.everything:
                known[:] = [norm * factor for norm in known]
            else:
                for i in positions:
                    known[i] *= factor

    def clamp(self, positions: Sequence[int], limit: float) -> bool:
        # Any norm bounds the peak, so it clears some blocks unread. The margin covers rounding.
        order = self._orders[0] if self._lazy_peaks else norms.PEAK
        bounds = dict(zip(positions, self.norms(positions, order)))
        by_dtype: Dict[torch.dtype, List[int]] = {}
        for i in positions:
            if bounds[i] * 1.02 > limit:
                by_dtype.setdefault(self.parameters[i].dtype, []).append(i)

        clamped = False
        for dtype, suspects in by_dtype.items():
            exact = writes.representable(limit, dtype)
            if not self._lazy_peaks:
                suspects = [i for i in suspects if bounds[i] > exact]
            elif not clamped:
                suspects = self._from_first_peak(suspects, exact)
            for kind in self._blocks.kinds(suspects):
                self._blocks.separate()
                writes.clamp(self._blocks.at(kind), exact)
            self._stale.update(suspects)
            clamped = clamped or bool(suspects)
        return clamped

    def clip_units(self, positions: Sequence[int], limit: units.Limit) -> bool:
        self._blocks.separate()
        filled = [i for i in positions if self._blocks.sizes[i]]
        flags = [
            flag
            for i in filled
            for flag in units.clip_units(self.names[i], self.parameters[i], limit)
        ]
        clipped = bool(flags) and bool(torch.stack([f.to(flags[0].device) for f in flags]).any())
        if self.sharding is not None:  # Every rank must agree on what to measure again.
            self._stale.update(positions)
        elif clipped:
            self._stale.update(filled)
        return clipped

    def discard(self) -> None:
        """Makes the optimizer's next step do nothing, and the scaler back off."""
        self.scaling.record_overflow()
        for parameter in (*self.parameters, *self.unlisted):
            parameter.grad = None

    def _from_first_peak(self, suspects: List[int], limit: float) -> List[int]:
        """The suspects from the first one that exceeds `limit`. The rest are cheaper to clamp."""
        if suspects and norms.peak(self._blocks.tensors[suspects[0]].view(-1)[:4096]) > limit:
            return suspects
        start, count = 0, 1
        while start < len(suspects):
            batch = suspects[start : start + count]
            peaks = norms.measure(self._blocks, batch, [norms.PEAK])[norms.PEAK]
            over = [i for i in batch if peaks[i] > limit]
            if over:
                return over + suspects[start + count :]
            start, count = start + count, count * 4
        return []

    def _measure(self, positions: Sequence[int], orders: List[float]) -> None:
        found = norms.measure(self._blocks, positions, orders)
        if self.sharding is not None:
            found, self.present, self.overflow = exchange(
                self.sharding, found, self._blocks.present, self.overflow
            )
        if positions is self.everything:
            self._norms.update(found)
            return
        for order in orders:
            for i in positions:
                self._norms[order][i] = found[order][i]
