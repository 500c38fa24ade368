"""Says in plain words what a run's norms and thresholds show, and suggests a threshold."""

from typing import Any, Dict, Iterator, List, Optional, Tuple

import numpy as np

from allennlp_clip.reporting.run import Run

Finding = Tuple[str, str]

_SPIKE = 10  # A norm this many times the usual one is a spike.
_COLLAPSE = 20  # A threshold this many times below the usual norm leaves little of any gradient.
_COLLAPSE_ADVICE = "With autoclip, set min_norm above the smallest norms, or set a history_size."


def findings(run: Run) -> Iterator[Finding]:
    """Yields (a stable code, a sentence or two), the most urgent first."""
    checks = (_ending, _growth, _skips, _collapse, _firing, _parts, _spikes, _vanishing, _context)
    for check in checks:
        yield from check(run)


def suggestion(run: Run) -> Optional[Dict[str, Any]]:
    """
    For a run that was only monitored: a limit at the median of its healthy norms.

    A diverging run cannot vouch for its later steps. So the opening steps set the scale, and norms
    far above it (an explosion) or far below it (dead units) are left out.
    """
    norms = run.raw_norm[run.raw_norm > 0]
    if not _only_monitored(run) or not len(norms):
        return None
    opening = _lower_median(norms[:5])
    healthy = norms[(norms <= _SPIKE * opening) & (norms >= opening / _SPIKE**2)]
    limit = float(f"{_lower_median(healthy):.2g}")
    return {
        "block": {"type": "norm", "max_norm": limit},
        "would_clip": float(np.mean(run.raw_norm > limit)),
    }


def percent(share: float) -> str:
    """Never rounds to 0% or 100% what is not."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{100 * share:.1f}%"


def _only_monitored(run: Run) -> bool:
    if run.rule is not None:
        return run.rule == "monitor"
    return not run.clipped.any() and bool(np.isnan(run.threshold).all())


def _lower_median(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _tenth(values: np.ndarray) -> int:
    return max(1, len(values) // 10)


def _name(run: Run, index: Any) -> str:
    name = run.parameters[run.largest[index]]
    return "an unnamed parameter" if name is None else f"'{name}'"


def _ending(run: Run) -> Iterator[Finding]:
    if run.error is not None:
        reason = run.error.partition("\n")[0]
        yield "stopped", f"Training stopped after step {run.step[-1]}. {reason}"
    elif not run.finished:
        yield "unfinished", f"The log ends at step {run.step[-1]}, with no sign of a finished run."


def _growth(run: Run) -> Iterator[Finding]:
    live = np.flatnonzero(run.raw_norm > 0)
    if len(live) < 2:
        return
    norms = run.raw_norm[live]
    usual = min(_lower_median(norms), _lower_median(norms[: max(5, _tenth(norms))]))
    if run.finished:
        late = _lower_median(norms[-_tenth(norms) :])
        if late > _SPIKE * usual:
            yield "growth", f"The norms grew over the run, from about {usual:.3g} to {late:.3g}."
        return
    peak = live[-5:][np.argmax(norms[-5:])]
    if run.raw_norm[peak] > _SPIKE * usual:
        yield (
            "growth",
            f"The norms grew before {'the crash' if run.error else 'the log ends'}, from about "
            f"{usual:.3g} to {run.raw_norm[peak]:.3g} at step {run.step[peak]}, most of all in "
            f"{_name(run, peak)}. Clip harder, or lower the learning rate.",
        )


def _skips(run: Run) -> Iterator[Finding]:
    skipped = np.flatnonzero(run.skipped)
    if len(skipped):
        culprits = run.largest[skipped]
        commonest = skipped[np.argmax(culprits == np.bincount(culprits).argmax())]
        yield (
            "skips",
            f"{len(skipped)} of {len(run.step)} steps had a non-finite gradient and were skipped, "
            f"first at step {run.step[skipped[0]]}, most often in {_name(run, commonest)}. Under "
            "mixed precision a few are normal.",
        )


def _collapse(run: Run) -> Iterator[Finding]:
    both = np.flatnonzero((run.norm > 0) & (run.threshold >= 0))
    if not run.limits_norm or not len(both):
        return
    recent = both[-_tenth(both) :]
    limit, usual = _lower_median(run.threshold[recent]), _lower_median(run.norm[recent])
    if limit * _COLLAPSE >= usual:
        return
    figures = f"{limit:.3g}, against a usual norm of {usual:.3g}"
    if np.ptp(run.threshold[both]) == 0:
        advice = "Raise it, unless you mean to normalise every gradient."
        yield "too_low", f"The threshold is far below the norms: {figures}. {advice}"
    else:
        yield "collapsed", f"The threshold has collapsed: it is {figures}. {_COLLAPSE_ADVICE}"


def _firing(run: Run) -> Iterator[Finding]:
    if _only_monitored(run) or run.skipped.all():
        return
    rate = float(run.clipped.mean())
    if rate == 0:
        largest = np.max(run.norm[run.norm >= 0], initial=0)
        yield (
            "never_fires",
            f"The threshold never fired, so the clipper changed nothing. The largest norm was "
            f"{largest:.3g}. If you expected clipping, lower the threshold or shorten the warm-up.",
        )
    elif rate < 0.1 and run.error is not None:
        yield "rarely_fires", f"Only {percent(rate)} of steps were clipped. Try a lower threshold."


def _parts(run: Run) -> Iterator[Finding]:
    collapsed, idle = [], []
    for name, part in run.parts.items():
        if part.moved and np.median(part.recent_ratios or [0]) > _COLLAPSE:
            collapsed.append(name)
        if part.threshold is not None and not part.clipped:
            idle.append(name)
    if collapsed:
        yield (
            "part_collapsed",
            f"The threshold has collapsed to far below the norms in {_some(collapsed)}. "
            f"{_COLLAPSE_ADVICE}",
        )
    if idle and run.clipped.any():
        yield "part_never_fires", f"The threshold never fired in {_some(idle)}."


def _some(names: List[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


def _spikes(run: Run) -> Iterator[Finding]:
    norms = run.norm[run.norm > 0]
    if not len(norms):
        return
    usual = _lower_median(norms)
    passed = np.flatnonzero((run.norm > _SPIKE * usual) & ~run.clipped)
    if len(passed):
        first = passed[0]
        yield (
            "unclipped_spikes",
            f"Spikes of over {_SPIKE} times the median norm went unclipped: {len(passed)} in all, "
            f"first at step {run.step[first]} in {_name(run, first)}.",
        )


def _vanishing(run: Run) -> Iterator[Finding]:
    norms = run.norm[run.norm >= 0]
    if not len(norms):
        return
    early, late = _lower_median(norms[: _tenth(norms)]), _lower_median(norms[-_tenth(norms) :])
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
    missing = int(run.step[-1]) - len(run.step)
    if missing > 0:
        yield "gaps", f"The log lacks {missing} of the first {run.step[-1]} steps."
