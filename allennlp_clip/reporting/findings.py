"""Says in plain words what a run's figures show. What to do about it is `advice`'s job."""

import math
from typing import Any, Iterator, List, Optional, Tuple

import numpy as np

from allennlp_clip.health.verdict import HARMFUL_SPIKE, Trouble, lower_median, tenth, usual_norm
from allennlp_clip.rule_api.collapse import COLLAPSE_FACTOR
from allennlp_clip.runlog.run import Run, rules_in

Finding = Tuple[str, str]

_RULES_WITH_NO_LIMIT = ("monitor", "skip_spikes", "chain", "groups", "schedule")


def findings(run: Run, trouble: Optional[Trouble]) -> Iterator[Finding]:
    """Yields (a stable code, a sentence or two), the most urgent first."""
    yield from _ending(run)
    if trouble is not None:
        verdict = "diverged" if trouble.code == "diverged" else "has been dead"
        word = "at" if trouble.code == "diverged" else "since"
        yield trouble.code, f"The run {verdict} {word} step {trouble.step}. {trouble.evidence}"
    for check in (_epoch_losses, _growth, _skips, _rate):
        yield from check(run)
    # After the trouble, any threshold is far below the norms, which says nothing about it.
    yield from _collapse(run, run.step < (trouble.step if trouble else math.inf))
    yield from _firing(run)
    yield from _parts(run, trouble)
    for check in (_spikes, _vanishing, _context):
        yield from check(run)


def percent(share: float) -> str:
    """Never rounds to 0% or 100% what is not."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{100 * share:.1f}%"


def never_clips(run: Run) -> bool:
    if run.block:
        return all(rule["type"] in _RULES_WITH_NO_LIMIT for rule in rules_in(run.block))
    return not run.clipped.any() and bool(np.isnan(run.threshold).all())


def rate_excess(run: Run) -> float:
    """By what factor 'auto' usually had to shorten the steps, for the learning rate's sake."""
    steps = np.flatnonzero(run.norm > 0)[-max(100, len(run.norm) // 2) :]
    is_bound = run.because("step_length", "loss")[steps] & (run.norm_after[steps] > 0)
    with np.errstate(all="ignore"):
        factors = np.where(is_bound, run.norm[steps] / run.norm_after[steps], 1.0)
    return lower_median(factors) if len(steps) else 1.0


def _name(run: Run, index: Any) -> str:
    name = run.words[run.largest[index]]
    return "an unnamed parameter" if name is None else f"'{name}'"


def _ending(run: Run) -> Iterator[Finding]:
    if run.outcome.error is not None:
        reason = run.outcome.error.partition("\n")[0]
        yield "stopped", f"Training stopped after step {run.step[-1]}. {reason}"
    elif not run.outcome.finished:
        yield "unfinished", f"The log ends at step {run.step[-1]}, with no sign of a finished run."


def _epoch_losses(run: Run) -> Iterator[Finding]:
    epochs = [(each.number, each.loss) for each in run.outcome.epochs if each.loss is not None]
    finite = run.loss[np.isfinite(run.loss)]
    for i, (number, loss) in enumerate(epochs):
        earlier = [*finite[:1].tolist(), *(each for _, each in epochs[:i])]
        # With nothing to start from, only an absurd figure can be told from fast learning.
        usual = (
            min(earlier[:2])
            if earlier
            else max(100.0, 100 * min(each for _, each in epochs[1:] or [(0, 1)]))
        )
        if loss > HARMFUL_SPIKE * usual > 0:
            shown = f"{loss:,.0f}" if 100 <= loss < 1e9 else f"{loss:.3g}"
            yield "loss_exploded", f"The training loss of epoch {number} exploded, to {shown}."
            return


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
    for_loss = run.skipped & run.because("nonfinite_loss")
    by_rule = run.skipped & (run.norm >= 0) & ~for_loss
    for_gradient = np.flatnonzero(run.skipped & ~by_rule & ~for_loss)
    if len(for_gradient):
        culprits = run.largest[for_gradient]
        commonest = for_gradient[np.argmax(culprits == np.bincount(culprits).argmax())]
        yield (
            "skips",
            f"{len(for_gradient)} of {total} steps had a non-finite gradient and were skipped, "
            f"first at step {run.step[for_gradient[0]]}, most often in {_name(run, commonest)}. "
            "Under mixed precision a few are normal.",
        )
    for code, which, cause in [
        ("nonfinite_loss", for_loss, "for a non-finite loss"),
        ("spikes_skipped", by_rule, "by the rule"),
    ]:
        if which.any():
            first = run.step[which][0]
            yield (
                code,
                f"{which.sum()} of {total} steps were skipped {cause}, first at step {first}.",
            )


def _rate(run: Run) -> Iterator[Finding]:
    excess = rate_excess(run)
    if excess >= 2:
        yield (
            "learning_rate_too_high",
            f"The learning rate is too high: 'auto' shortened a typical step {excess:.2g}-fold.",
        )


def _collapse(run: Run, is_healthy: np.ndarray) -> Iterator[Finding]:
    for_rate = run.because("step_length", "loss")
    both = np.flatnonzero(
        is_healthy & (run.norm > 0) & (run.threshold >= 0) & ~for_rate & ~run.skipped
    )
    if not run.limits_norm or len(both) < 3:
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
    if not len(norms):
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
    if late <= early * 1e-4:
        yield (
            "vanishing",
            f"The gradients have all but vanished: the usual norm began at {early:.3g} and ended "
            f"at {late:.3g}. The model has either fitted the data or stopped learning.",
        )


def _context(run: Run) -> Iterator[Finding]:
    share = float(np.mean(run.raw_norm > run.norm))
    if share:
        yield (
            "grad_norm",
            f"The trainer's grad_norm acted first, and clipped {percent(share)} of steps. The "
            f"table shows what it left. Before it, norms reached {np.nanmax(run.raw_norm):.3g}.",
        )
    first = int(run.step[0])
    was_added = first > 1 and first in run.blocks and not run.holes
    if was_added:
        yield "block_added", f"The block was added on a resume, so the log begins at step {first}."
    starts = sorted(run.blocks)
    changes = [b for a, b in zip(starts, starts[1:]) if run.blocks[a] != run.blocks[b]]
    if changes:
        earlier = run.blocks[starts[starts.index(changes[-1]) - 1]].get("type")
        yield "block_changed", f"The block changed at step {changes[-1]}, from a '{earlier}' block."
    steps = np.concatenate([[first - 1 if was_added else 0], run.step])
    gaps = [(int(steps[i]) + 1, int(steps[i + 1]) - 1) for i in np.flatnonzero(np.diff(steps) > 1)]
    if gaps or run.holes:
        count = sum(last - start + 1 for start, last in gaps)
        spans = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in gaps[:3])
        lacking = (
            f"The log lacks {count} steps: {spans}{' and more' * (len(gaps) > 3)}. " if gaps else ""
        )
        crash = f"A crash left NUL bytes on line {run.holes[0]}." if run.holes else ""
        yield "gaps", (lacking + crash).strip()
