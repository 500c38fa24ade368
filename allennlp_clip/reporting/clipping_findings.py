"""What the step log shows of the norms, and of what the block did about them."""

import math
from typing import Any, Iterator, List, Optional, Tuple

import numpy as np

from allennlp_clip.diagnosis.norms import HARMFUL_SPIKE, lower_median, tenth, usual_norm
from allennlp_clip.diagnosis.verdict import Trouble
from allennlp_clip.reporting.run_rules import limits_norm, rule_classes
from allennlp_clip.rules.running.collapse import COLLAPSE_FACTOR
from allennlp_clip.storage.log.run import Run, rules_in

Finding = Tuple[str, str]

_MIN_NORMS, _SAME_NORM, _HIGHEST_LIMIT = 10, 1e-4, 10  # To tell that a norm has been clipped.


def clipping_findings(run: Run, trouble: Optional[Trouble]) -> Iterator[Finding]:
    """Yields the findings on the norms, the skips and the threshold."""
    yield from _growth(run)
    yield from _skips(run)
    # After the trouble, any threshold is far below the norms, which says nothing about it.
    yield from _collapse(run, run.step < (trouble.step if trouble else math.inf))
    yield from _firing(run)
    yield from _parts(run, trouble)
    for check in (_upstream, _spikes, _vanishing):
        yield from check(run)


def percent(share: float) -> str:
    """Formats a share, and never rounds it to 0% or 100% unless it is that."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{100 * share:.1f}%"


def never_clips(run: Run) -> bool:
    """Returns whether the run's block only watched."""
    if run.block:
        return not any(rule.may_clip for rule in rule_classes(run))
    return not run.clipped.any() and bool(np.isnan(run.threshold).all())


def has_many_skips(run: Run) -> bool:
    """Returns whether more than one step in twenty was skipped."""
    return run.skipped.sum() > max(_MIN_NORMS, len(run.step) / 20)


def rate_excess(run: Run) -> float:
    """Returns by what factor the steps had to be shortened, for the learning rate's sake."""
    own_ceiling = run.block.get("max_learning_rate", np.inf)
    if run.lowered_peak and run.lowered_peak < float(f"{own_ceiling:.2g}"):
        lowered = (run.learning_rate_factor > 0) & (run.learning_rate_factor < 1)
        return 1 / float(run.learning_rate_factor[lowered][-1])
    steps = np.flatnonzero(run.norm > 0)[-max(100, len(run.norm) // 2) :]
    is_bound = run.because("step_length", "loss")[steps] & (run.norm_after[steps] > 0)
    with np.errstate(all="ignore"):
        factors = np.where(is_bound, run.norm[steps] / run.norm_after[steps], 1.0)
    return lower_median(factors) if len(steps) else 1.0


def _name(run: Run, index: Any) -> str:
    name = run.words[run.largest[index]]
    return "an unnamed parameter" if name is None else f"'{name}'"


def _growth(run: Run) -> Iterator[Finding]:
    live = np.flatnonzero(run.raw_norm > 0)
    if len(live) < 2:
        return
    norms, usual = run.raw_norm[live], usual_norm(run)
    if run.outcome.finished:
        late = lower_median(norms[-tenth(norms) :])
        if late > HARMFUL_SPIKE * usual:
            yield "growth", f"The norms grew over the run, from about {usual:.3g} to {late:.3g}."
        return
    peak = live[-5:][np.argmax(norms[-5:])]
    if run.raw_norm[peak] > HARMFUL_SPIKE * usual:
        yield (
            "growth",
            f"The norms grew before {'the crash' if run.outcome.error else 'the log ends'}, from "
            f"about {usual:.3g} to {run.raw_norm[peak]:.3g} at step {run.step[peak]}, most of all "
            f"in {_name(run, peak)}.",
        )


def _skips(run: Run) -> Iterator[Finding]:
    total = len(run.step)
    if not run.is_ours:
        if run.skipped.any():
            count, first = run.skipped.sum(), run.step[run.skipped][0]
            yield "skips", f"{count} logged gradient norms are not finite, first at step {first}."
        return
    for_loss = run.skipped & run.because("nonfinite_loss")
    by_rule = run.skipped & (run.norm >= 0) & ~for_loss
    for_gradient = np.flatnonzero(run.skipped & ~by_rule & ~for_loss)
    if len(for_gradient):
        culprits = run.largest[for_gradient]
        commonest = for_gradient[np.argmax(culprits == np.bincount(culprits).argmax())]
        yield (
            "skips",
            f"{len(for_gradient)} of {total} steps had a non-finite gradient and were skipped, "
            f"first at step {run.step[for_gradient[0]]}, most often in {_name(run, commonest)}."
            + " Under mixed precision a few are normal."
            * (not has_many_skips(run)),
        )
    for code, which, cause in [
        ("nonfinite_loss", for_loss, "for a non-finite loss"),
        ("spikes_skipped", by_rule & ~run.because("sat_out"), "by the rule"),
    ]:
        if which.any():
            first = run.step[which][0]
            yield (
                code,
                f"{which.sum()} of {total} steps were skipped {cause}, first at step {first}.",
            )


def _upstream(run: Run) -> Iterator[Finding]:
    norms = run.raw_norm[run.raw_norm > 0]
    if len(norms) < _MIN_NORMS or not run.is_ours or "clipped_upstream" in run.mistakes:
        return
    limit = float(f"{norms.max():.2g}")
    share = float(np.mean(np.abs(norms / limit - 1) < _SAME_NORM))
    if share > 0.5 and abs(norms.max() / limit - 1) < _SAME_NORM and limit <= _HIGHEST_LIMIT:
        yield (
            "clipped_upstream",
            f"{percent(share)} of the norms are exactly {limit:g}, and none is higher. Something "
            "clips the gradients before the block sees them, which hides their spikes.",
        )


def _collapse(run: Run, is_healthy: np.ndarray) -> Iterator[Finding]:
    for_rate = run.because("step_length", "loss")
    both = np.flatnonzero(
        is_healthy & (run.norm > 0) & (run.threshold >= 0) & ~for_rate & ~run.skipped
    )
    if not limits_norm(run) or len(both) < 3:
        return
    recent = both[-max(3, tenth(both)) :]
    limit, usual = lower_median(run.threshold[recent]), lower_median(run.norm[recent])
    if limit * COLLAPSE_FACTOR >= usual:
        return
    figures = f"{limit:.3g}, against a usual norm of {usual:.3g}"
    is_fixed = any(rule.get("max_norm") == limit for rule in rules_in(run.block))
    if is_fixed or np.ptp(run.threshold[both]) == 0:
        yield "too_low", f"The threshold is far below the norms: {figures}."
    else:
        yield "collapsed", f"The threshold has collapsed: it is {figures}."


def _firing(run: Run) -> Iterator[Finding]:
    if never_clips(run) or run.skipped.all():
        return
    rate = float(run.clipped.mean())
    if rate == 0:
        largest = np.max(run.norm[run.norm >= 0], initial=0)
        yield "never_fires", f"No step was clipped. The largest norm was {largest:.3g}."
    elif rate < 0.1 and run.outcome.error is not None:
        yield "rarely_fires", f"Only {percent(rate)} of steps were clipped."


def _parts(run: Run, trouble: Optional[Trouble]) -> Iterator[Finding]:
    collapsed, idle = [], []
    for name, part in run.parts.items():
        if part.moved and np.median(part.recent_ratios or [0]) > COLLAPSE_FACTOR:
            collapsed.append(name)
        if part.threshold is not None and not part.clipped:
            idle.append(name)
    if collapsed and trouble is None and rate_excess(run) < 2:
        yield (
            "part_collapsed",
            f"The threshold has collapsed to far below the norms in {_some(collapsed)}.",
        )
    is_complete = not np.isnan(run.part_threshold[run.clipped]).any()
    if idle and run.clipped.any() and is_complete:
        yield "part_never_fires", f"The threshold never fired in {_some(idle)}."


def _some(names: List[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


def _spikes(run: Run) -> Iterator[Finding]:
    norms = run.norm[run.norm > 0]
    if not len(norms) or not run.is_ours:
        return
    usual = lower_median(norms)
    passed = np.flatnonzero((run.norm > HARMFUL_SPIKE * usual) & ~run.clipped & ~run.skipped)
    if len(passed):
        first = passed[0]
        yield (
            "unclipped_spikes",
            f"Spikes of over {HARMFUL_SPIKE} times the median norm went unclipped: "
            f"{len(passed)} in all, "
            f"first at step {run.step[first]} in {_name(run, first)}.",
        )


def _vanishing(run: Run) -> Iterator[Finding]:
    norms = run.norm[run.norm >= 0]
    if not len(norms):
        return
    early, late = lower_median(norms[: tenth(norms)]), lower_median(norms[-tenth(norms) :])
    if early and late <= min(early * 1e-4, norms[0]):  # The early ones may have exploded.
        yield (
            "vanishing",
            f"The gradients have all but vanished: the usual norm began at {early:.3g} and ended "
            f"at {late:.3g}. The model has either fitted the data or stopped learning.",
        )
