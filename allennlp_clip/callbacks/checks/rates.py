"""A learning rate that is not the one that the user means."""

from typing import Optional

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe

_NEGLIGIBLE = 1e-6  # As a share of the peak.
# A schedule may end at 0, or touch it before a restart, for this share of the steps so far.
_SHARE_OF_AN_ENDING, _LEAST_STEPS = 0.02, 10


class RateVanished(Check):
    """Proves that training goes on at a rate that is a negligible share of its peak."""

    code, needs_optimizer = "rate_vanished", False

    def __init__(self) -> None:
        self._since: Optional[int] = None

    def find(self, probe: Probe) -> Optional[Mistake]:
        rate, step = probe.record.learning_rate, probe.record.step
        peak = probe.state.highest_rate
        if rate is None or rate >= _NEGLIGIBLE * peak:
            self._since = None
            return None
        self._since = self._since or step
        probe.is_followed_up |= step - self._since < _LEAST_STEPS
        if step - self._since < max(_LEAST_STEPS, _SHARE_OF_AN_ENDING * step):
            return None
        return Mistake(
            f"The learning rate has fallen from {peak:.3g} to {rate:.3g}, and training has "
            f"gone on at next to nothing since step {self._since}.",
            "If the scheduler counts epochs, call scheduler.step() once an epoch, and not on each "
            "batch. If it counts steps, give it the run's true number of steps.",
        )


class RateNotTaken(Check):
    """Proves that a checkpoint has put its own rate in place of the one that the run was given."""

    code = "rate_not_taken"

    def find(self, probe: Probe) -> Optional[Mistake]:
        if probe.rates_around_load is None:
            return None
        given, loaded = probe.rates_around_load
        rate = probe.record.learning_rate or 0.0
        has_schedule = given.has_schedule and loaded.has_schedule
        # AllenNLP's scheduler has already stepped. Any other change since the load is the user's.
        is_still_loaded = rate == loaded.now or (has_schedule and given.base < rate <= loaded.base)
        may_have_decayed = loaded.base < given.base and not has_schedule
        if given.base in (0, loaded.base) or may_have_decayed or not is_still_loaded:
            return None
        ceiling = probe.pipeline.clipper.run_settings.max_learning_rate
        if ceiling is not None and ceiling < loaded.base:
            return None
        fix = (
            "After loading, set 'lr' and 'initial_lr' in each group, and the scheduler's base_lrs."
        )
        if given.base < loaded.base:
            fix = (
                f"Put max_learning_rate: {given.base:g} in the block, which no checkpoint changes."
            )
        return Mistake(
            f"The run was given a learning rate of {given.base:g}, but its checkpoint has "
            f"{loaded.base:g}, and that is the one in use.",
            fix,
        )
