"""One optimizer step's gradients: read once, and written once."""

import math
from operator import mul
from types import SimpleNamespace
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients import exchange, norms, optimizers, skipping, views, writes
from allennlp_clip.gradients.amp import Scaling
from allennlp_clip.gradients.parameters import Names, collect
from allennlp_clip.gradients.sharding import find_sharding, is_distributed
from allennlp_clip.gradients.transfer import Transfer
from allennlp_clip.gradients.units import Units
from allennlp_clip.gradients.views import Views

_DTYPES: List[Any] = [None, torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Layout(NamedTuple):
    """What a rule must know about the parameters to tell whether it can be right on them."""

    names: Names
    """Those of the whole model, frozen parameters too."""
    named: bool
    """False where the caller gave bare parameters, and the names are only positions."""
    engine: Optional[str]
    """What cuts the tensors into shards, if anything."""
    mixes_parameters: bool
    """Whether one tensor may hold pieces of several parameters."""


class Step:
    """
    Methods take positions in `names`, and must run under `torch.no_grad()`.

    `measure` comes first. `scale` only notes a factor, and keeps the cached norms up to date by
    arithmetic. `write` then applies all factors, the scaler's too, in one pass over the memory.
    """

    def __init__(
        self,
        parameters: Any,
        optimizer: Any = None,
        scaler: Any = None,
        *,
        loss: Any = None,
        loss_scale: float = 1.0,
        process_group: Any = None,
    ) -> None:
        self.optimizers = optimizers.as_list(optimizer)
        self._found = found = collect(parameters, self.optimizers)
        self.names, self.parameters = found.names, found.tensors
        self.everything = range(len(self.names))
        self.sharding = find_sharding(self.names, self.parameters, self.optimizers, process_group)
        engine, mixes = self.sharding[2:4] if self.sharding else (None, False)
        self.layout = Layout(found.all_names, found.named, engine, mixes)
        self.scaling = Scaling(scaler, self.optimizers, found)
        self.is_scaled = self.scaling.active or loss_scale != 1
        self.number = 0
        self.loss: Optional[float] = None
        self.overflow = False
        self._given_loss = _as_scalar(loss)
        self._loss_scale = loss_scale

        self._factor = 1.0  # Still to be written: to every gradient, and then to each.
        self._factors: Optional[List[float]] = None
        self._norms: Dict[float, List[float]] = {}
        self._totals: Dict[float, float] = {}
        self._peaks: Optional[List[float]] = None
        self._unsettled: Dict[float, norms.Reading] = {}
        self._stale: Set[int] = set()
        self._units: Optional[Units] = None

    def unscale(self) -> None:
        """For a caller that needs the scaler's factor out of the gradients, and no figures."""
        self.views = Views(self.parameters, [*self._found.unowned, *self._found.left_out])
        self.scaling.unscale(self.views)

    def measure(
        self, norm_types: Iterable[float], peaks: bool = False, units: bool = False
    ) -> None:
        """Fetches the norms, the loss and the scaler's figures in one read and one all-reduce."""
        self.views = Views(self.parameters, [*self._found.unowned, *self._found.left_out])
        self.present: Sequence[int] = self.views.present
        transfer = Transfer()
        scale = self.scaling.take_over_unscaling(self.views)
        if scale is not None:
            transfer.add_number(scale, self._receive_scale)
        elif self.scaling.active:
            for flag in self.scaling.unscale(self.views):
                transfer.add_number(flag, self._receive_overflow)
        if self._given_loss is not None:
            transfer.add_number(self._given_loss, self._receive_loss)

        # On one CPU a later look costs no more. Elsewhere it would cost a read or an all-reduce.
        self._is_local = self.sharding is None and all(map(views.is_host, self.views.samples()))
        if units and self.sharding is None and not self._is_local:
            self._units = Units(self.parameters)
            self._units.fresh.update(filter(self._units.is_supported, self.everything))
            self._units.read(sorted(self._units.fresh), transfer)
        self._read(self.everything, sorted(norm_types), peaks and not self._is_local, transfer)
        if self.sharding is None and self.loss is not None and is_distributed():
            (losses,) = exchange.gather(None, self._device, [self.loss])
            self.loss = _mean(losses)

    # Reading

    def norms(self, positions: Sequence[int], norm_type: float) -> List[float]:
        known = self._up_to_date(positions, norm_type)
        self._settle()
        return known if positions is self.everything else [known[i] for i in positions]

    def norm(self, positions: Sequence[int], norm_type: float) -> float:
        if len(positions) < len(self.everything):
            return norms.combine(self.norms(positions, norm_type), norm_type)
        known = self._up_to_date(positions, norm_type)
        if norm_type not in self._totals:
            self._totals[norm_type] = norms.combine(known, norm_type)
        return self._totals[norm_type]

    def norm_if_known(self, positions: Sequence[int], norm_type: float) -> Optional[float]:
        is_stale = self._stale and not self._stale.isdisjoint(positions)
        return None if is_stale else self.norm(positions, norm_type)

    def largest(self, norm_type: float) -> Optional[str]:
        """The parameter with the largest norm, or one whose norm is not finite."""
        if not self.present:
            return None
        known = self._up_to_date(self.everything, norm_type)
        if math.isnan(sum(known)):
            return next(name for name, n in zip(self.names, known) if not math.isfinite(n))
        most = max(known)
        return self.names[known.index(most) if most else self.present[0]]

    def weight_norms(self, positions: Sequence[int]) -> List[float]:
        holders: List[Any] = [SimpleNamespace(grad=None) for _ in self.everything]
        for i in positions:
            holders[i].grad = self.parameters[i].detach()
        found = norms.measure(Views(holders), self.everything, 2.0)
        if self.sharding is not None:
            (table,) = exchange.gather(self.sharding.group, self._device, found)
            found = exchange.whole_norms(table, self.sharding, 2.0)
        return [found[i] for i in positions]

    def unit_norms(self, positions: Sequence[int]) -> np.ndarray:
        units = self._fresh_units(positions)
        factors = np.repeat(self._pending(), units.counts) / self._loss_scale
        return (units.gradients * factors)[units.indices(positions)]

    def weight_unit_norms(self, positions: Sequence[int]) -> np.ndarray:
        units = self._fresh_units(positions)
        return units.weights[units.indices(positions)]

    # Changing

    def scale(self, positions: Sequence[int], factor: float) -> None:
        if len(positions) < len(self.everything):
            self.scale_each(positions, [factor] * len(positions))
            return
        if factor and self._factor * factor < 1e-300:  # Too small for one float.
            self.write()
        self._factor *= factor
        self._totals = {norm_type: total * factor for norm_type, total in self._totals.items()}
        for known in self._cached():
            known[:] = [norm * factor for norm in known]

    def scale_each(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        self._settle()
        if min(factors) * min(self._factors or [1.0]) * self._factor < 1e-300:
            self.write()
        self._totals = {}
        if self._factors is None:
            self._factors = [1.0] * len(self.everything)
        for known in (self._factors, *self._cached()):
            if positions is self.everything:
                known[:] = map(mul, known, factors)
                continue
            for i, factor in zip(positions, factors):
                known[i] *= factor

    def scale_units(self, positions: Sequence[int], factors: np.ndarray) -> None:
        units = self._fresh_units(positions)
        after, pending = self.unit_norms(positions) * factors, self._pending()
        self._settle()
        self.views.separate()
        written = np.repeat(pending, units.counts)
        written[units.indices(positions)] *= factors
        units.multiply(positions, written)
        units.gradients *= np.where(
            np.isin(np.arange(len(written)), units.indices(positions)), written, 1
        )
        for i in positions:
            pending[i] = 1.0
        self._factor, self._factors, self._totals = 1.0, pending, {}

        filled = [i for i in positions if units.counts[i]]
        if list(self._norms) != [2] or self._peaks is not None:
            self._stale.update(filled)
        elif filled:  # The units' 2-norms give each tensor's.
            whole = norms.Segments([units.counts[i] for i in filled]).norms(after, 2)
            for i, norm in zip(filled, whole.tolist()):
                self._norms[2][i] = norm

    def clamp(self, positions: Sequence[int], limit: float) -> bool:
        # Any norm bounds the peak, so it clears some views unread. The margin covers rounding.
        bounds = self.norms(positions, max(self._norms))
        if not self._is_local:
            if self._peaks is None:
                self._read(self.everything, [], True, Transfer())
            assert self._peaks is not None
            bounds = [self._peaks[i] for i in positions]
        self.write()
        floor = limit / 1.02
        changed: List[int] = []
        for dtype, suspects in self._by_dtype([i for i, x in zip(positions, bounds) if x > floor]):
            exact = writes.representable(limit * self._loss_scale, dtype)
            if self._peaks is not None:
                suspects = [i for i in suspects if self._peaks[i] * self._loss_scale > exact]
            elif not changed:
                suspects = self._from_first_peak(suspects, exact)
            changed += suspects
        written = positions if self._is_traced() else sorted(changed)
        for kind in self.views.kinds(written):
            self.views.separate()
            tensors, sizes = self.views.at(kind), list(map(self.views.sizes.__getitem__, kind))
            writes.clamp(
                tensors, sizes, writes.representable(limit * self._loss_scale, tensors[0].dtype)
            )
        self._stale.update(written)
        self._units = None
        return bool(changed)

    def write(self) -> None:
        if self._factor == 1 and self._factors is None and not self._is_traced():
            return
        self.views.separate()
        pending = None if self._factors is None else self._pending()
        for kind in self.views.kinds(self.everything):
            if pending is None:
                writes.multiply(self.views.at(kind), self._factor)
            else:
                writes.multiply_each(self.views.at(kind), list(map(pending.__getitem__, kind)))
        self._factor, self._factors, self._units = 1.0, None, None

    def discard(self) -> None:
        """Makes the optimizer's next step do nothing."""
        # ShardedDDP reduces buckets that the gradients are views of, and would lose any new ones.
        must_stay = optimizers.fairscale_oss(self.optimizers) is not None
        for parameter in (*self.parameters, *self._found.left_out):
            parameter.grad = (
                parameter.grad.zero_() if must_stay and parameter.grad is not None else None
            )
        self._factor, self._factors = 1.0, None
        skipping.cancel_next_step(self.optimizers, self.scaling.active)

    # The rest serves the methods above.

    def _receive_scale(self, scale: float) -> None:
        self._factor = 1 / scale if scale else math.inf

    def _receive_overflow(self, flag: float) -> None:
        self.overflow = self.overflow or bool(flag)

    def _receive_loss(self, loss: float) -> None:
        self.loss = loss

    @property
    def _device(self) -> torch.device:
        return (self.views.samples() or self.parameters)[0].device

    def _is_traced(self) -> bool:
        return any(map(views.is_traced, self.views.samples()))

    def _by_dtype(self, positions: List[int]) -> Iterable[Tuple[torch.dtype, List[int]]]:
        """The same on every rank, also one that has none of a gradient."""
        if self.sharding is None:
            return [(self.views.tensors[k[0]].dtype, list(k)) for k in self.views.kinds(positions)]
        dtypes = self._agreed_dtypes
        return [(d, own) for d in _DTYPES[1:] if (own := [i for i in positions if dtypes[i] == d])]

    def _pending(self) -> List[float]:
        factors = self._factors or [1.0] * len(self.everything)
        return list(factors) if self._factor == 1 else [self._factor * each for each in factors]

    def _cached(self) -> List[List[float]]:
        return [*self._norms.values(), *([] if self._peaks is None else [self._peaks])]

    def _true_values(self, stored: List[float]) -> List[float]:
        """Norms of what is in memory, as they are with all factors in and the loss's scale out."""
        if self._factor == 1 == self._loss_scale and self._factors is None:
            return stored
        return [norm * factor / self._loss_scale for norm, factor in zip(stored, self._pending())]

    def _up_to_date(self, positions: Sequence[int], norm_type: float) -> List[float]:
        if self._stale and not self._stale.isdisjoint(positions):
            stale, self._stale, self._totals = sorted(self._stale), set(), {}
            self._read(stale, list(self._norms), self._peaks is not None, Transfer())
        if norm_type not in self._norms:
            self._read(self.everything, [norm_type], False, Transfer())
        return self._norms[norm_type]

    def _read(
        self, positions: Sequence[int], norm_types: List[float], peaks: bool, transfer: Transfer
    ) -> None:
        wanted = [*norm_types, math.inf] if peaks else norm_types
        readings = [norms.Reading(self.views, positions, each, transfer) for each in wanted]
        transfer.run()
        for norm_type, reading in zip(norm_types, readings):
            if (
                reading.faint
                and self._is_local
                and not reading.faint_ones_matter()
                and not self._norms
            ):
                self._unsettled[norm_type] = reading  # Until a part's own norm is asked for.
            else:
                reading.settle_faint_ones()
            reading.take_moduli()
        found = [self._true_values(reading.norms) for reading in readings]
        if self.sharding is not None:
            found = self._agree(found, wanted)

        if positions is self.everything:
            self._norms.update(zip(norm_types, found))
            self._peaks = found[-1] if peaks else self._peaks
            return
        for known, fresh in zip(self._cached(), found):
            for i in positions:
                known[i] = fresh[i]

    def _settle(self) -> None:
        for norm_type, reading in self._unsettled.items():
            for i in reading.faint:
                exact = norms.careful_norm(self.views.tensors[i], norm_type)
                self._norms[norm_type][i] = exact * self._factor / self._loss_scale
        self._unsettled = {}

    def _agree(self, found: List[List[float]], norm_types: List[float]) -> List[List[float]]:
        """Turns this rank's norms into those of whole parameters, and shares the step's facts."""
        assert self.sharding is not None
        dtypes: List[float] = [
            0 if view is None else _DTYPES.index(view.dtype) for view in self.views.tensors
        ]
        for row in (*found, dtypes):
            for i in self.sharding.elsewhere:
                row[i] = 0
        facts = [self.overflow, self.loss is not None, self.loss or 0.0]
        *tables, dtype_table, (overflows, has_loss, losses) = exchange.gather(
            self.sharding.group, self._device, *found, dtypes, facts
        )
        codes = dtype_table.max(axis=1).astype(int)
        self.present = np.flatnonzero(codes).tolist()
        self._agreed_dtypes: List[Any] = [_DTYPES[code] for code in codes]
        if not self._norms:
            self.overflow = bool(overflows.any())
            self.loss = _mean(losses[has_loss > 0]) if has_loss.any() else None
        return [exchange.whole_norms(t, self.sharding, n) for t, n in zip(tables, norm_types)]

    def _fresh_units(self, positions: Sequence[int]) -> Units:
        units = self._units = self._units or Units(self.parameters)
        missing = [i for i in positions if i not in units.fresh]
        if not missing:
            units.settle()
            return units
        for i in missing:
            if not units.is_supported(i):
                raise ValueError(
                    f"Clipping by unit needs dense weights with dense or COO gradients, which "
                    f"'{self.names[i]}' lacks. Give that parameter another rule, with 'groups'."
                )
        transfer, elsewhere = Transfer(), set(self.sharding.elsewhere if self.sharding else ())
        units.read([i for i in missing if i not in elsewhere], transfer)
        transfer.run()
        units.settle()
        if self.sharding is not None:
            both = np.stack([units.gradients, units.weights])
            units.gradients, units.weights = exchange.highest(
                self.sharding.group, self._device, both
            )
        units.fresh.update(missing)
        return units

    def _from_first_peak(self, suspects: List[int], limit: float) -> List[int]:
        """The suspects from the first one that exceeds `limit`. The rest are cheaper to clamp."""
        if norms.peak(self.views.tensors[suspects[0]].view(-1)[:4096]) > limit:
            return suspects
        start, count = 0, 1
        while start < len(suspects):
            batch = suspects[start : start + count]
            peaks = norms.measure(self.views, batch, math.inf)
            over = [i for i in batch if peaks[i] > limit]
            if over:
                return over + suspects[start + count :]
            start, count = start + count, count * 4
        return []


def _as_scalar(loss: Any) -> Any:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        loss = loss.detach()
        return loss.full_tensor() if hasattr(loss, "full_tensor") else loss
    if loss is None or (isinstance(loss, (int, float, np.number)) and not isinstance(loss, bool)):
        return loss
    raise TypeError(
        f"The gradient clipper got {loss!r:.60} as loss=, which takes one number: the unscaled "
        "loss whose gradients these are."
    )


def _mean(values: np.ndarray) -> float:
    return sum(values.reshape(-1).tolist()) / values.size
