"""Numbers that are lost in half precision."""

import math
from typing import Dict, NamedTuple, Optional, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe, listed
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.setup import ModelSetup
from allennlp_clip.gradients.tensors.samples import sample_of

_HALVES = (torch.float16, torch.bfloat16)
_STEPS_TO_PROVE = 4
_LEAST_SAMPLES = 16
_LONGEST_STEP = 8  # Times the rate. No adaptive optimizer of torch's moves a weight that far.

_LEAST_NORMAL_FLOAT16, _LEAST_FLOAT16 = 2.0**-14, 2.0**-24


class _Sample(NamedTuple):
    weights: np.ndarray
    gradients: np.ndarray


class UpdatesRoundedAway(Check):
    """
    Proves that most weights of a half-precision tensor have gradients, and do not change.

    It looks only at torch's own optimizers, since another may keep the lost digits in its state.
    It waits for the rate to reach its peak, and ignores the end of a decay.
    """

    code = "updates_rounded_away"

    def __init__(self) -> None:
        self._looked_at: Set[Tuple[int, torch.dtype]] = set()
        self._suspects: Dict[str, Tensor] = {}
        self._first: Dict[str, _Sample] = {}
        self._last: Dict[str, _Sample] = {}
        self._due, self._rate = 0, 0.0

    def before_clipping(self, probe: Probe) -> None:
        record, peak = probe.record, probe.state.highest_rate
        if not self._suspects and (record.learning_rate or 0) > peak / 2:
            self._suspects = {
                name: p
                for name, p in _stepped_by_torch(probe.setup, _HALVES).items()
                if p.grad is not None and (id(p), p.dtype) not in self._looked_at
            }
            self._due, self._rate = record.step + _STEPS_TO_PROVE, peak
            self._first = self._look(probe)
        elif self._suspects and record.step >= self._due:
            self._last = self._look(probe)
        # During a warm-up it makes do with the usual probes.
        is_waiting = bool(self._suspects) and record.step < self._due
        probe.is_followed_up |= is_waiting and peak == self._rate

    def find(self, probe: Probe) -> Optional[Mistake]:
        record, peak = probe.record, probe.state.highest_rate
        if record.result.skipped or peak != self._rate:
            self._suspects = {}  # These steps are no fair trial, so it begins again.
        if not self._suspects or record.step < self._due:
            return None
        suspects, self._suspects = self._suspects, {}
        self._looked_at.update((id(p), p.dtype) for p in suspects.values())
        names = [name for name in self._first if name in self._last]
        is_adaptive = probe.setup.optimizers.kind() == "adaptive"
        if is_adaptive and any(self._has_leapt(name, suspects[name].dtype) for name in names):
            return None
        stuck = {name: share for name in names if (share := self._share_unchanged(name)) > 1 / 2}
        if not stuck:
            return None
        worst = sorted(stuck, key=stuck.__getitem__, reverse=True)
        dtype = str(suspects[worst[0]].dtype).partition(".")[2]
        return Mistake(
            f"Updates are rounded away in {listed(worst)}. These weights are in {dtype}, and at a "
            f"rate of {self._rate:.3g}, {np.mean(list(stuck.values())):.0%} of those sampled had "
            f"gradients but did not change in {_STEPS_TO_PROVE} steps.",
            "Keep the weights that train in float32, and run the forward pass under "
            "torch.autocast. Or use an optimizer that has master weights or stochastic rounding.",
        )

    def close(self) -> None:
        self._suspects = {}

    def _look(self, probe: Probe) -> Dict[str, _Sample]:
        found = {}
        for name, parameter in self._suspects.items():
            weights = sample_of(parameter)
            gradients = sample_of(parameter.grad)
            if weights is not None and gradients is not None and weights.shape == gradients.shape:
                found[name] = _Sample(probe.read(weights), probe.read(gradients))
        return found

    def _share_unchanged(self, name: str) -> float:
        first, last = self._first[name], self._last[name]
        has_gradients = (first.gradients != 0) & (last.gradients != 0)
        if has_gradients.sum() < _LEAST_SAMPLES:
            return 0.0
        return float(np.mean(first.weights[has_gradients] == last.weights[has_gradients]))

    def _has_leapt(self, name: str, dtype: torch.dtype) -> bool:
        """
        Returns whether a weight has crossed a gap that is wider than any step, as it can under
        stochastic rounding that has been patched onto the optimizer.
        """
        first, last = self._first[name].weights, self._last[name].weights
        least_gap = np.minimum(abs(first), abs(last)) * torch.finfo(dtype).eps / 2
        return bool(((first != last) & (least_gap > _LONGEST_STEP * self._rate)).any())


class EpsilonUnderflows(Check):
    """Proves that an optimizer adds an `eps` of 0 to a divisor, because it works in float16."""

    code = "epsilon_underflows"

    def find(self, probe: Probe) -> Optional[Mistake]:
        halves = _stepped_by_torch(probe.setup, (torch.float16,))
        if not halves:
            return None
        for stepping, group in probe.setup.optimizers.groups():
            epsilon = group.get("eps")
            own = set(map(id, group["params"]))
            names = [name for name, p in halves.items() if id(p) in own]
            is_lost = isinstance(epsilon, float) and 0 < epsilon <= _LEAST_FLOAT16 / 2
            if names and is_lost and not group.get("fused"):  # A fused step works in float32.
                return Mistake(
                    f"{stepping.__name__}'s eps of {epsilon:g} is 0 in float16, the dtype of "
                    f"{listed(names)}. A small gradient will be divided by 0.",
                    "Keep the weights that train in float32, and use torch.autocast with a "
                    "GradScaler. Or use bfloat16, or eps=1e-4.",
                )
        return None


class LossScaleCollapsed(Check):
    """Proves that the loss scale is under 1, and leaves the gradients too small for float16."""

    code = "loss_scale_collapsed"

    def find(self, probe: Probe) -> Optional[Mistake]:
        result, found = probe.record.result, probe.setup.found
        scale = result.loss_scale
        if scale is None or scale >= 1:
            return None
        count = sum(found.tensors[i].numel() for i in probe.record.gradient_positions)
        typical = result.norm * scale / math.sqrt(max(1, count))
        if not (typical < _LEAST_NORMAL_FLOAT16 or scale <= _LEAST_FLOAT16):
            return None
        return Mistake(
            f"The loss scale has sunk to {scale:.3g}, so the gradients underflow in float16. "
            "Overflows have kept halving it, which means that no scale cures them.",
            "Find the operation whose gradient is not finite, and run it in float32. Or use "
            "bfloat16, which needs no scale.",
        )


def _stepped_by_torch(setup: ModelSetup, dtypes: Tuple[torch.dtype, ...]) -> Dict[str, Tensor]:
    """Returns the trained parameters of these dtypes that one of torch's optimizers steps."""
    pairs = zip(setup.found.names, setup.found.tensors)
    found = {name: p for name, p in pairs if p.dtype in dtypes and p.requires_grad}
    groups = setup.optimizers.groups() if found else []
    known = {id(p) for pair in groups if optimizers.kind(*pair) for p in pair[1]["params"]}
    return {name: p for name, p in found.items() if id(p) in known}
