"""A step's values: read once, the same on every rank, and kept up to date by arithmetic."""

import math
from typing import Dict, List, Optional, Sequence, Set, Tuple

from allennlp_clip.gradients import losses
from allennlp_clip.gradients.agreement import GlobalNorms, StepValues, agree
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors import norms, views
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.views import Views
from allennlp_clip.gradients.tensors.writes import Factors, multiply_at

Readings = List[norms.Reading]


class Measurements:
    """
    The norms of one step's gradients, as they will be once all factors are written and `loss_scale`
    is taken out.
    """

    def __init__(
        self, source: Views, sharding: Optional[Sharding], factors: Factors, loss_scale: float
    ) -> None:
        self.present: Sequence[int] = source.present
        """The positions that have a gradient on any rank."""
        self.loss = losses.Loss()
        self.overflow = False
        """Whether the scaler has seen one, on any rank."""
        self.own_and_shared: Optional[Tuple[Sequence[float], Sequence[float]]] = None
        """With several ranks, each gradient's first norm on this one, and over all."""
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

    def read(
        self, norm_types: List[float], peaks: bool, step_values: StepValues, transfer: Transfer
    ) -> None:
        """Measures the gradients for the first time, and runs whatever else waits in `transfer`."""
        reading = None
        if peaks and not self.is_local:
            reading = norms.Reading(self._source, self._everything, math.inf, transfer)
        agreed = self._read(self._everything, norm_types, step_values, transfer)
        self.present = agreed.present
        self.loss = agreed.loss
        self.overflow = agreed.overflow
        if agreed.own_norms is not None:
            self.own_and_shared = agreed.own_norms, list(agreed.norms[0])
        if reading is not None:
            self._peaks = self._with_factors(reading.norms)

    def norms(self, positions: Sequence[int], norm_type: float) -> List[float]:
        """Returns the norm of each gradient at `positions`."""
        known = self._up_to_date(positions, norm_type)
        self.settle()
        return known if isinstance(positions, range) else [known[i] for i in positions]

    def norm(self, positions: Sequence[int], norm_type: float) -> float:
        """Returns the norm of the gradients at `positions` together."""
        if len(positions) < len(self._everything):
            return norms.combine(self.norms(positions, norm_type), norm_type)
        if norm_type not in self._totals:
            known = self._up_to_date(positions, norm_type)
            self._totals[norm_type] = norms.combine(known, norm_type)
        return self._totals[norm_type]

    def is_stale(self, positions: Sequence[int]) -> bool:
        """Returns whether any of these gradients has been clamped since it was measured."""
        return bool(self._stale) and not self._stale.isdisjoint(positions)

    def largest(self, norm_type: float) -> Optional[int]:
        """Returns the position with the largest norm, or one whose norm is not finite."""
        if not self.present:
            return None
        known = self._up_to_date(self._everything, norm_type)
        if not math.isfinite(sum(known)) and not all(map(math.isfinite, known)):
            # It spreads backwards from where it arose, so the last one is nearest to the cause.
            return max(i for i, norm in enumerate(known) if not math.isfinite(norm))
        most = max(known)
        return known.index(most) if most else self.present[0]

    def median(self, norm_type: float) -> Optional[float]:
        """Returns the median of the parameters' norms."""
        known = self._up_to_date(self._everything, norm_type)
        ordered = sorted(
            known if len(self.present) == len(known) else [known[i] for i in self.present]
        )
        return ordered[len(ordered) // 2] if ordered else None

    def peak_bounds(self, positions: Sequence[int]) -> List[float]:
        """
        Returns the largest magnitude in each of this rank's views. Where `is_local`, a larger norm.
        """
        bounds = self.norms(positions, max(self._norms))
        if self.is_local:
            return bounds
        if self._peaks is None or not all(math.isfinite(self._peaks[i]) for i in positions):
            self._peaks = self._with_factors(
                norms.measure(self._source, self._everything, math.inf)
            )
        return [self._peaks[i] for i in positions]

    # What has been done to the gradients since

    def scaled(self, factor: float) -> None:
        """Updates the norms after all gradients have been scaled by `factor`."""
        self._totals = {norm_type: total * factor for norm_type, total in self._totals.items()}
        for known in self._cached():
            known[:] = [norm * factor for norm in known]

    def scaled_each(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        """Updates the norms after each gradient has been scaled by its own factor."""
        self._totals = {}
        for known in self._cached():
            multiply_at(known, positions, factors)

    def changed(self, positions: Sequence[int], new_2_norms: Optional[List[float]] = None) -> None:
        """Takes the new 2-norms of gradients that have changed, or else marks them as stale."""
        self._totals = {}
        if new_2_norms is None or list(self._norms) != [2] or self._peaks is not None:
            self._stale.update(positions)
            return
        for i, norm in zip(positions, new_2_norms):
            self._norms[2][i] = norm

    def clamped_on_ranks(
        self, sharding: Sharding, positions: Sequence[int], floor: float, changed: List[int]
    ) -> bool:
        """
        Returns whether a clamp has changed any rank's gradients, where it has `changed` these here.
        One all-reduce tells, and brings the new norms. A norm up to `floor` has not changed
        anywhere.
        """
        assert self._peaks is not None
        for i in changed:
            self._peaks[i] = math.inf  # Not known.
        bounds = self.norms(positions, max(self._norms))
        suspects = sorted(i for i, bound in zip(positions, bounds) if bound > floor)
        if not suspects:
            return False
        self._totals = {}
        step_values = StepValues(was_clamped=not set(changed) <= set(sharding.elsewhere))
        return self._read(suspects, list(self._norms), step_values, Transfer()).was_clamped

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
            stale = sorted(self._stale)
            self._stale = set()
            self._peaks = None
            self._read(stale, list(self._norms), StepValues(), Transfer())
        if norm_type not in self._norms:
            self._read(self._everything, [norm_type], StepValues(), Transfer())
        return self._norms[norm_type]

    def _read(
        self,
        positions: Sequence[int],
        norm_types: List[float],
        step_values: StepValues,
        transfer: Transfer,
    ) -> GlobalNorms:
        """
        Measures the gradients at `positions`, agrees with any other ranks, and keeps the norms.
        """
        readings = [
            norms.Reading(self._source, positions, norm_type, transfer) for norm_type in norm_types
        ]
        if self._sharding is None:
            agreed = self._finish_alone(readings, step_values, transfer)
        else:
            agreed = self._finish_with_peers(self._sharding, readings, step_values, transfer)

        if positions is self._everything:
            self._norms.update(zip(norm_types, agreed.norms))
        else:
            for known, fresh in zip(self._norms.values(), agreed.norms):
                for i in positions:
                    known[i] = fresh[i]
        return agreed

    def _finish_alone(
        self, readings: Readings, step_values: StepValues, transfer: Transfer
    ) -> GlobalNorms:
        """Runs the transfer and returns the step's values, where there are no other ranks."""
        own_losses, overflows = map(
            transfer.fetch_numbers, (step_values.losses, step_values.overflows)
        )
        if step_values.scale is not None:
            transfer.add_number(step_values.scale, self._receive_scale)
        transfer.run()
        self._check(readings)
        found = [self._with_factors(reading.norms) for reading in readings]
        loss = losses.of_one_rank(own_losses)
        return GlobalNorms(
            found, self._source.present, any(overflows), step_values.was_clamped, loss
        )

    def _finish_with_peers(
        self, sharding: Sharding, readings: Readings, step_values: StepValues, transfer: Transfer
    ) -> GlobalNorms:
        factors = self._unwritten_factors()
        if step_values.scale is not None:
            transfer.add_number(step_values.scale, self._receive_scale)
        if any(reading.needs_transfer for reading in readings):
            transfer.run()
        self._check(readings)
        return agree(self._source, sharding, readings, factors, step_values, transfer)

    def _check(self, readings: Readings) -> None:
        may_wait = self.is_local and not self._norms
        for reading in readings:
            if reading.underflowed and may_wait and not reading.underflow_matters():
                self._unsettled[reading.norm_type] = reading
            else:
                reading.remeasure_underflowed()
            reading.take_moduli()

    def _with_factors(self, stored: List[float]) -> List[float]:
        if not self._factors.are_all_one or self._loss_scale != 1:
            multiply_at(stored, self._everything, self._unwritten_factors())
        return stored

    def _unwritten_factors(self) -> List[float]:
        return [factor / self._loss_scale for factor in self._factors.by_position()]

    def _receive_scale(self, scale: float) -> None:
        self._factors.shared = 1 / scale if scale else math.inf
