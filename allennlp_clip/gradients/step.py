"""One optimizer step's gradients: read once, and written once."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, Iterable, List, Optional, Sequence

import numpy as np
import torch

from allennlp_clip import checks
from allennlp_clip.gradients import losses
from allennlp_clip.gradients.agreement import StepValues
from allennlp_clip.gradients.measurements import Measurements
from allennlp_clip.gradients.optim import skipping
from allennlp_clip.gradients.optim.amp import Scaling
from allennlp_clip.gradients.optim.parameters import NamedParameters
from allennlp_clip.gradients.optim.rates import Rates
from allennlp_clip.gradients.ranks.exchange import Exchange
from allennlp_clip.gradients.ranks.sharding import place_like_their_weights
from allennlp_clip.gradients.ranks.whole_norms import whole_norms
from allennlp_clip.gradients.setup import Setup
from allennlp_clip.gradients.tensors import norms, views, writes
from allennlp_clip.gradients.tensors.compat import refuse_graph_capture
from allennlp_clip.gradients.tensors.host import Segments
from allennlp_clip.gradients.tensors.norms import with_own_gradient
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.units import Units
from allennlp_clip.gradients.tensors.views import Views
from allennlp_clip.gradients.tensors.writes import Factors
from allennlp_clip.results import StepRecord


class StepGradients:
    """
    Reads and changes the gradients of one step. Rules use it through `Gradients`.

    Methods take positions in `names`, and must run under `torch.no_grad()`.

    `measure` comes first, and leaves its values in `measured`. `scale` only notes a factor.
    `write` then applies all factors, the scaler's too, in one pass over the memory.
    """

    def __init__(
        self,
        setup: Setup,
        scaler: Any = None,
        loss: Any = None,
        loss_scale: float = 1.0,
        record: Optional[StepRecord] = None,
    ) -> None:
        if loss_scale != 1:
            loss_scale = checks.positive("loss_scale", loss_scale)
        self.setup, self.sharding = setup, setup.ranks.sharding
        self.names, self.parameters = setup.found.names, setup.found.tensors
        self.everything = range(len(self.names))
        self.scaling = Scaling(scaler, setup.optimizers, setup.found)
        self.is_scaled = self.scaling.active or loss_scale != 1
        self.number = 0
        self.record = record
        """A pipeline's record of this step. A bare call to a clipper has none."""
        self.meter = record.meter if record else None
        self._rates = record.rates if record else None
        self.loss_scale = None if loss_scale == 1 else loss_scale
        """What the loss was multiplied by, if anything. A scaler's is known after `measure`."""
        self._losses = losses.as_scalars(loss)
        self._loss_scale = loss_scale
        self._factors = Factors(len(self.names))
        self._units: Optional[Units] = None

    def unscale(self) -> None:
        """Takes the scaler's factor out of the gradients, without measuring them."""
        self._look()
        self.scaling.unscale(self.views)

    def measure(
        self, norm_types: Iterable[float], peaks: bool = False, units: bool = False
    ) -> None:
        """Fetches the norms, the loss and the scaler's values in one read and one all-reduce."""
        refuse_graph_capture()
        self._look()
        transfer = self.meter.hand_over() if self.meter else Transfer()
        if self.record is not None and self.record.transfer is not None:
            transfer.take_over(self.record.transfer)
        scale = self.scaling.take_over_unscaling(self.views)
        must_unscale = scale is None and self.scaling.active
        overflows = self.scaling.unscale(self.views) if must_unscale else []
        if units and not self.measured.is_local:
            self._units = Units(self.parameters)
            self._read_units(
                self._units, list(filter(self._units.is_supported, self.everything)), transfer
            )
        shared_loss = None
        if self.setup.shares_loss and self._losses:
            everyone = Exchange((None,), self.views.device)
            shared_loss = transfer.fetch(everyone.add_up(losses.tally(self._losses, everyone)))
        if self.scaling.scale is not None:
            transfer.add_number(self.scaling.scale, partial(setattr, self, "loss_scale"))
        step_values = StepValues(self._losses, overflows, scale)
        self.measured.read(sorted(norm_types), peaks, step_values, transfer)
        if self.record is not None:
            self.record.gradient_positions = self.measured.present
            self.record.own_and_shared_norms = self.measured.own_and_shared
        if shared_loss is not None:
            self.measured.loss = losses.from_tally(shared_loss)
        if self.measured.present:
            skipping.end_earlier_skip(self.setup.optimizers)

    def sample_weights(self, has_2_norms: bool) -> None:
        """Samples the weights, so that the update can be measured. Call it before any clipping."""
        if self.meter is not None:
            found = list(self.measured.norms(self.everything, 2.0)) if has_2_norms else None
            self.meter.begin(
                self.number, self.parameters, self.measured.present, found, self.sharding
            )

    def rates(self) -> Rates:
        """Returns the optimizers' learning rates, which are read once a step."""
        self._rates = self._rates or self.setup.optimizers.rates()
        return self._rates

    def weight_norms(self, positions: Sequence[int]) -> List[float]:
        """Returns the 2-norm of each parameter's weights."""
        holders: List[Any] = [SimpleNamespace(grad=None) for _ in self.everything]
        for i in positions:
            weights = self.parameters[i].detach()
            # Quantised weights are frozen, and their stored numbers are not their values.
            if weights.element_size() > 1 and (weights.is_floating_point() or weights.is_complex()):
                holders[i].grad = weights
        found = norms.measure(Views(holders), self.everything, 2.0)
        if self.sharding is not None:
            exchange = Exchange(self.sharding.groups, self.views.device)
            own = [(2.0, found)]
            is_held = [True] * len(found)
            (found,) = whole_norms(exchange, self.sharding, own, is_held, Transfer()).norms
        return [found[i] for i in positions]

    def slope_along_weights(self, positions: Sequence[int]) -> float:
        """Returns the sum of each gradient times its weight."""
        factors = np.array(self._factors.by_position()) / self._loss_scale
        if self.sharding is not None:  # A piece counts once, however many ranks hold it.
            exchange = Exchange(self.sharding.groups, self.views.device)
            factors *= np.array(self.sharding.pieces) / exchange.ranks
            factors[list(self.sharding.elsewhere)] = 0
        own = [i for i in positions if self.views.sizes[i] and factors[i]]
        found = [with_own_gradient(self.parameters[i]).to(self.views.device) for i in own]
        transfer = Transfer()
        products = torch.stack(found) if found else torch.zeros(0)
        if self.sharding is not None:
            products = exchange.add_up((exchange.row(products) * exchange.row(factors[own])).sum())
        totals = transfer.fetch(products)
        transfer.run()
        return float(totals.sum() if self.sharding is not None else totals @ factors[own])

    def unit_norms(self, positions: Sequence[int]) -> np.ndarray:
        """Returns the 2-norm of each unit's gradient."""
        units = self._fresh_units(positions)
        factors = np.repeat(self._factors.by_position(), units.counts) / self._loss_scale
        return (units.gradients * factors)[units.indices(positions)]

    def weight_unit_norms(self, positions: Sequence[int]) -> np.ndarray:
        """Returns the 2-norm of each unit's weights."""
        units = self._fresh_units(positions)
        return units.weights[units.indices(positions)]

    def scale(self, positions: Sequence[int], factor: float) -> None:
        """Notes one factor for these gradients, which `write` will apply."""
        if len(positions) < len(self.everything):
            self.scale_each(positions, [factor] * len(positions))
            return
        self._factors.shared *= factor
        self.measured.scaled(factor)

    def scale_each(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        """Notes a factor for each of these gradients, which `write` will apply."""
        self.measured.settle()
        self._factors.multiply(positions, factors)
        self.measured.scaled_each(positions, factors)

    def scale_units(self, positions: Sequence[int], factors: np.ndarray) -> None:
        """Multiplies each unit's gradient by its factor, at once."""
        units = self._fresh_units(positions)
        after = self.unit_norms(positions) * factors
        self.measured.settle()
        self.views.separate()
        written = np.repeat(self._factors.by_position(), units.counts)
        own = units.indices(positions)
        written[own] *= factors
        units.multiply(positions, written)
        units.gradients[own] *= written[own]
        self._factors.drop(positions)
        filled = [i for i in positions if units.counts[i]]
        if filled:
            whole = Segments([units.counts[i] for i in filled]).norms(after, 2)
            self.measured.changed(filled, whole.tolist())

    def clamp(self, positions: Sequence[int], limit: float) -> bool:
        """
        Clamps these gradients to ±`limit` at once, and returns whether any changed on any rank.
        """
        bounds = dict(zip(positions, self.measured.peak_bounds(positions)))
        self.write()
        floor = limit / 1.02  # Views below this are cleared unread. The margin covers rounding.
        changed: List[int] = []
        for kind in self.views.kinds([i for i in bounds if bounds[i] > floor]):
            suspects = list(kind)
            dtype = self.views.tensors[kind[0]].dtype
            exact = writes.representable(limit * self._loss_scale, dtype)
            if not self.measured.is_local:
                suspects = [i for i in suspects if bounds[i] * self._loss_scale > exact]
            elif not changed:
                suspects = self._from_first_peak(suspects, exact)
            changed += suspects
        written = positions if any(map(views.is_traced, self.views.samples())) else sorted(changed)
        for kind in self.views.kinds(written):
            self.views.separate()
            tensors = self.views.at(kind)
            sizes = list(map(self.views.sizes.__getitem__, kind))
            exact = writes.representable(limit * self._loss_scale, tensors[0].dtype)
            writes.clamp(tensors, sizes, exact)
        self._units = None
        if self.sharding is not None:
            return self.measured.clamped_on_ranks(self.sharding, positions, floor, changed)
        self.measured.changed(written)
        return bool(changed)

    def write(self) -> None:
        """Multiplies the gradients by the factors that have been noted."""
        if not self._factors.are_all_one:
            self._units = None
        self._factors.write(self.views)

    def discard(self) -> None:
        """Makes the optimizer's next step do nothing."""
        # ShardedDDP reduces buckets that the gradients are views of, and would lose any new ones.
        must_stay = self.setup.optimizers.fairscale_oss
        for parameter in (*self.parameters, *self.setup.found.left_out):
            if parameter.grad is not None:
                parameter.grad = parameter.grad.zero_() if must_stay else None
        self._factors.drop()
        skipping.cancel_next_step(self.setup.optimizers, self.scaling.active)

    def _look(self) -> None:
        if self.setup.layout.engine is not None:
            place_like_their_weights(self.parameters)
        self.views = Views(self.parameters, [*self.setup.found.unowned, *self.setup.found.left_out])
        self.measured = Measurements(self.views, self.sharding, self._factors, self._loss_scale)

    def _fresh_units(self, positions: Sequence[int]) -> Units:
        """
        Returns the units, after reading any of these parameters' norms that are not known yet.
        """
        units = self._units = self._units or Units(self.parameters)
        missing = [i for i in positions if i not in units.fresh]
        for i in missing:
            if not units.is_supported(i):
                raise ValueError(
                    f"Clipping by unit needs dense weights with dense or COO gradients, which "
                    f"{self.names[i]!r} lacks. Give that parameter another rule, with 'groups'."
                )
        transfer = Transfer()
        self._read_units(units, missing, transfer)
        transfer.run()
        units.settle()
        if self.sharding is not None and not units.agreed.issuperset(positions):
            exchange = Exchange(self.sharding.groups, self.views.device)
            both = transfer.fetch(exchange.highest(units.gradients, units.weights))
            transfer.run()
            units.gradients, units.weights = both.reshape(2, -1)
            units.agreed.update(positions)
        return units

    def _read_units(self, units: Units, positions: List[int], transfer: Transfer) -> None:
        elsewhere = set(self.sharding.elsewhere if self.sharding else ())
        units.read([i for i in positions if i not in elsewhere], transfer)
        units.fresh.update(positions)

    def _from_first_peak(self, suspects: List[int], limit: float) -> List[int]:
        """
        Returns the suspects from the first one that exceeds `limit`. The rest are cheaper to clamp.
        """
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


class PreparedParameters(NamedParameters):
    """The named parameters that a pipeline gives its clipper, with their gradients' step."""

    def __init__(self, step: StepGradients) -> None:
        super().__init__(step.setup.parameters)
        self.step = step
