"""A step's figures: read once, the same on every rank, and kept up to date by arithmetic."""

import math
from typing import Any, Dict, List, Optional, Sequence, Set, Tuple

import numpy as np
import torch

from allennlp_clip.gradients import losses
from allennlp_clip.gradients.ranks import exchange
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors import norms, views
from allennlp_clip.gradients.tensors.factors import Factors, multiply_at
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.views import Views

_DTYPES: List[Any] = [None, torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Measurements:
    """The norms are those of the gradients with all `factors` in, and `loss_scale` out."""

    def __init__(
        self, source: Views, sharding: Optional[Sharding], factors: Factors, loss_scale: float
    ) -> None:
        self.present: Sequence[int] = source.present
        """The positions that have a gradient on any rank."""
        self.loss = losses.Loss()
        self._own_losses: List[float] = []
        self.overflow = False
        """Whether the scaler has seen one, on any rank."""
        self.is_local = sharding is None and all(map(views.is_host, source.samples()))
        """Whether a later look costs no more. Elsewhere it costs a read or an all-reduce."""
        self._source, self._sharding = source, sharding
        self._factors, self._loss_scale = factors, loss_scale
        self._everything = range(len(source.tensors))
        self._norms: Dict[float, List[float]] = {}
        self._totals: Dict[float, float] = {}
        self._peaks: Optional[List[float]] = None
        self._unsettled: Dict[float, norms.Reading] = {}
        self._stale: Set[int] = set()
        self._agreed_dtypes: List[Any] = []

    def read(self, norm_types: List[float], peaks: bool, transfer: Transfer) -> None:
        """The first read, which also runs whatever else is waiting in `transfer`."""
        self._read(self._everything, norm_types, peaks and not self.is_local, transfer)
        if self._sharding is None and self._own_losses:
            self.loss = losses.from_rows([losses.row(self._own_losses)])

    def share_loss_with_all_ranks(self) -> None:
        if self._own_losses:
            (table,) = exchange.gather(None, self._source.device, losses.row(self._own_losses))
            self.loss = losses.from_rows(table.T.tolist())

    def receive_loss(self, loss: float) -> None:
        self._own_losses.append(loss)

    def receive_overflow(self, flag: float) -> None:
        self.overflow = self.overflow or bool(flag)

    def norms(self, positions: Sequence[int], norm_type: float) -> List[float]:
        known = self._up_to_date(positions, norm_type)
        self.settle()
        return known if isinstance(positions, range) else [known[i] for i in positions]

    def norm(self, positions: Sequence[int], norm_type: float) -> float:
        if len(positions) < len(self._everything):
            return norms.combine(self.norms(positions, norm_type), norm_type)
        known = self._up_to_date(positions, norm_type)
        if norm_type not in self._totals:
            self._totals[norm_type] = norms.combine(known, norm_type)
        return self._totals[norm_type]

    def is_stale(self, positions: Sequence[int]) -> bool:
        return bool(self._stale) and not self._stale.isdisjoint(positions)

    def largest(self, norm_type: float) -> Optional[int]:
        """The position with the largest norm, or one whose norm is not finite."""
        if not self.present:
            return None
        known = self._up_to_date(self._everything, norm_type)
        if not math.isfinite(sum(known)) and not all(map(math.isfinite, known)):
            # It spreads backwards from where it arose, so the last one is nearest to the cause.
            return max(i for i, norm in enumerate(known) if not math.isfinite(norm))
        most = max(known)
        return known.index(most) if most else self.present[0]

    def peak_bounds(self, positions: Sequence[int]) -> List[float]:
        """Each view's largest magnitude, or where `is_local` only a norm, which is no smaller."""
        bounds = self.norms(positions, max(self._norms))
        if self.is_local:
            return bounds
        if self._peaks is None:
            self._read(self._everything, [], True, Transfer())
        assert self._peaks is not None
        return [self._peaks[i] for i in positions]

    def by_dtype(self, positions: List[int]) -> List[Tuple[torch.dtype, List[int]]]:
        """The same on every rank, also on one that has none of a gradient."""
        if self._sharding is None:
            kinds = self._source.kinds(positions)
            return [(self._source.tensors[kind[0]].dtype, list(kind)) for kind in kinds]
        found = [(d, [i for i in positions if self._agreed_dtypes[i] == d]) for d in _DTYPES[1:]]
        return [(dtype, own) for dtype, own in found if own]

    # What has been done to the gradients since

    def scaled(self, factor: float) -> None:
        self._totals = {norm_type: total * factor for norm_type, total in self._totals.items()}
        for known in self._cached():
            known[:] = [norm * factor for norm in known]

    def scaled_each(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        self._totals = {}
        for known in self._cached():
            multiply_at(known, positions, factors)

    def changed(self, positions: Sequence[int], new_2_norms: Optional[List[float]] = None) -> None:
        self._totals = {}
        if new_2_norms is None or list(self._norms) != [2] or self._peaks is not None:
            self._stale.update(positions)
            return
        for i, norm in zip(positions, new_2_norms):
            self._norms[2][i] = norm

    def settle(self) -> None:
        """Measures again the views that may have underflowed, which the total could do without."""
        for norm_type, reading in self._unsettled.items():
            for i in reading.underflowed:
                exact = norms.careful_norm(self._source.tensors[i], norm_type)
                self._norms[norm_type][i] = exact * self._factors.shared / self._loss_scale
        self._unsettled = {}

    def _cached(self) -> List[List[float]]:
        return [*self._norms.values(), *([] if self._peaks is None else [self._peaks])]

    def _up_to_date(self, positions: Sequence[int], norm_type: float) -> List[float]:
        if self.is_stale(positions):
            stale, self._stale = sorted(self._stale), set()
            self._read(stale, list(self._norms), self._peaks is not None, Transfer())
        if norm_type not in self._norms:
            self._read(self._everything, [norm_type], False, Transfer())
        return self._norms[norm_type]

    def _read(
        self, positions: Sequence[int], norm_types: List[float], peaks: bool, transfer: Transfer
    ) -> None:
        wanted = [*norm_types, math.inf] if peaks else norm_types
        readings = [norms.Reading(self._source, positions, each, transfer) for each in wanted]
        transfer.run()
        may_wait = self.is_local and not self._norms
        for norm_type, reading in zip(norm_types, readings):
            if reading.underflowed and may_wait and not reading.underflow_matters():
                self._unsettled[norm_type] = reading
            else:
                reading.remeasure_underflowed()
            reading.take_moduli()
        found = [reading.norms for reading in readings]
        if not self._factors.are_all_one or self._loss_scale != 1:
            factors = [factor / self._loss_scale for factor in self._factors.by_position()]
            for stored in found:
                multiply_at(stored, self._everything, factors)
        if self._sharding is not None:
            found = self._agree(self._sharding, found, wanted)

        if positions is self._everything:
            self._norms.update(zip(norm_types, found))
            self._peaks = found[-1] if peaks else self._peaks
            return
        for known, fresh in zip(self._cached(), found):
            for i in positions:
                known[i] = fresh[i]

    def _agree(
        self, sharding: Sharding, found: List[List[float]], norm_types: List[float]
    ) -> List[List[float]]:
        """Turns this rank's norms into those of whole parameters, and shares the step's facts."""
        tensors = self._source.tensors
        dtypes: List[float] = [0 if view is None else _DTYPES.index(view.dtype) for view in tensors]
        for row in (*found, dtypes):
            for i in sharding.elsewhere:
                row[i] = 0
        *tables, dtype_table, overflows, loss_table = exchange.gather(
            sharding.group,
            self._source.device,
            *found,
            dtypes,
            [self.overflow],
            losses.row(self._own_losses),
        )
        if not self._norms:
            codes = dtype_table.max(axis=1).astype(int)
            self.present = np.flatnonzero(codes).tolist()
            self._agreed_dtypes = [_DTYPES[code] for code in codes]
            self.overflow = bool(overflows.any())
            self.loss = losses.from_rows(loss_table.T.tolist())
        return [exchange.whole_norms(table, sharding, n) for table, n in zip(tables, norm_types)]
