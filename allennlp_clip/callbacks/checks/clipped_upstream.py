"""Clipping by norm that comes before ours."""

import math
from collections import deque
from typing import Deque, List, NamedTuple, Optional

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe
from allennlp_clip.gradients.optim import amp

_SAME = 0.01  # Numbers that differ by less are the same, to within the rounding of bfloat16.
_STEPS_TO_PROVE, _STEPS_TO_FOLLOW = 3, 20


class _Shrinking(NamedTuple):
    norm: float
    """The unscaled norm that the clipper found."""
    scale: float
    factor: float
    """What all gradients had been multiplied by since the backward pass."""


class ClippedUpstream(Check):
    """Proves that gradients are scaled down by a factor that varies, to a norm that does not."""

    code = "clipped_upstream"

    def __init__(self) -> None:
        self._seen: Deque[_Shrinking] = deque(maxlen=_STEPS_TO_FOLLOW)
        self._is_still_scaled = False

    def before_clipping(self, probe: Probe) -> None:
        training = probe.pipeline.training
        if training is not None and probe.record.is_scaled:
            chain = training.optimizers.chains[0]
            self._is_still_scaled = not amp.is_unscaled(training.scaler, chain)

    def find(self, probe: Probe) -> Optional[Mistake]:
        result = probe.record.result
        factor = _common_factor(probe)
        if "norm_before_grad_norm" in probe.record.log:  # AllenNLP's own key, which is announced.
            return None
        if factor is None or not 0 < result.norm < math.inf:
            return None
        now = _Shrinking(result.norm, result.loss_scale or 1.0, factor)
        probe.is_followed_up |= len(self._seen) < _STEPS_TO_FOLLOW - 1
        self._seen.append(now)
        if _is_a_limit([one for one in self._seen if _is_same(one.norm, now.norm)]):
            return self._mistake(now, is_on_scaled=self._is_still_scaled)
        limit = now.norm * now.scale
        if _is_a_limit([one for one in self._seen if _is_same(one.norm * one.scale, limit)]):
            return self._mistake(now, is_on_scaled=True)
        return None

    def _mistake(self, now: _Shrinking, is_on_scaled: bool) -> Mistake:
        """Puts the proof in words. Clipping of scaled gradients gets a sentence more."""
        is_on_scaled = is_on_scaled and now.scale > 1
        evidence = (
            "Something clips the gradients before the block sees them. After the backward pass, "
            "all of them were scaled down by a factor that varies, to a norm of "
            f"{now.norm * (now.scale if is_on_scaled else 1):.3g} on each of {_STEPS_TO_PROVE} "
            "steps."
        )
        if is_on_scaled:
            evidence += (
                f" They still had the loss scale of {now.scale:g} in them, so their true norm is "
                f"only {now.norm:.3g}."
            )
        return Mistake(
            evidence,
            "Remove clip_grad_norm_, or set your trainer's max_grad_norm to 0, or use its adapter "
            "in allennlp_clip.frameworks.",
        )


def _common_factor(probe: Probe) -> Optional[float]:
    """Returns the one factor under 1 by which the gradients have changed, if there is one."""
    factors = [
        history.at_the_step / history.passes[-1].size_after
        for history in probe.histories
        if history.passes and history.passes[-1].size_after > 0
    ]
    if factors and 0 < max(factors) < 1 - _SAME and _is_same(min(factors), max(factors)):
        return factors[0]
    return None


def _is_a_limit(with_one_norm: List[_Shrinking]) -> bool:
    """Returns whether enough steps came to one norm, from norms that were far from the same."""
    factors = [one.factor for one in with_one_norm]
    unscaled = [one.factor * one.scale for one in with_one_norm]
    varies = all(max(values) > (1 + 5 * _SAME) * min(values) for values in (factors, unscaled))
    return len(factors) >= _STEPS_TO_PROVE and varies


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME)
