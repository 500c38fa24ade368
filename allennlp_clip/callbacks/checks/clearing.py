"""The two ways to misplace `zero_grad()`."""

from typing import Optional

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe


class GradientsNotCleared(Check):
    """Proves that one step's gradient has gone into the next step."""

    code = "gradients_not_cleared"

    def find(self, probe: Probe) -> Optional[Mistake]:
        for history in probe.histories:
            passes, left = history.passes, history.left_by_last_step
            found_by_each = [one.size_before for one in passes]
            left_for_each = [left, *(one.size_after for one in passes[:-1])]
            if passes and left > 0 and found_by_each == left_for_each and not history.was_replaced:
                return Mistake(
                    f"The gradients are not cleared between steps. That of {history.name!r} still "
                    f"had the last step's size of {left:.3g} when the next backward pass added to "
                    "it.",
                    "Call optimizer.zero_grad() after each optimizer.step().",
                )
        return None


class BatchesDiscarded(Check):
    """
    Proves that a batch was observed and backpropagated, and its gradient cleared before the step.

    A loop may clear a gradient on purpose, after a pass for an adversary. It then has more passes
    than batches. A sharpness-aware method moves the weights between its passes.
    """

    code = "batches_discarded"

    def find(self, probe: Probe) -> Optional[Mistake]:
        for history in probe.histories:
            passes = history.passes
            has_same_weights = len({one.weight_size for one in passes}) == 1
            if len(passes) != probe.batches or not has_same_weights or history.was_replaced:
                continue
            cleared_before = [i for i, one in enumerate(passes) if one.size_before == 0]
            lost = max(cleared_before, default=0)
            if lost:
                return Mistake(
                    f"The step has {probe.batches} batches, but only the last "
                    f"{probe.batches - lost} counted. The gradient of {history.name!r} was cleared "
                    "between two of their backward passes.",
                    "Move zero_grad() out of the loop that accumulates, to after optimizer.step().",
                )
        return None
