"""Tells whether a run went wrong for good, and at which step."""

import math
from typing import List, NamedTuple, Optional, Sequence

import numpy as np

from allennlp_clip.runlog.outcome import Epoch, Outcome
from allennlp_clip.runlog.run import Run

HARMFUL_SPIKE = 10
"""A norm this many times the usual one can do damage."""

_MOST_NORMS = 100_000


class Trouble(NamedTuple):
    step: int
    """The first step that did damage. A checkpoint from before it is healthy."""
    code: str
    """`"diverged"` or `"dead"`."""
    evidence: str


def find_trouble(run: Run) -> Optional[Trouble]:
    """The losses decide where the log has them. Otherwise the epochs' metrics and the norms do."""
    has_losses = not np.isnan(run.loss).all()
    by_steps = _loss_diverged(run) if has_losses else _norms_exploded(run)
    found = [each for each in (by_steps, _dead(run)) if each is not None]
    by_epochs = _epochs_diverged(run) if not (has_losses and found) else None
    return min([*found, by_epochs] if by_epochs else found, default=None)


def healthy_norms(run: Run, steps: int) -> List[float]:
    if any(block.get("norm_type", 2) != 2 for block in run.blocks.values()):
        return []
    trouble = find_trouble(run)
    last = min(steps, trouble.step - 1) if trouble else steps
    norms = run.norm[(run.step <= last) & (run.norm > 0)]
    if not len(norms):  # Even a run that failed at once began with a sound gradient.
        norms = run.norm[(run.step <= steps) & (run.norm > 0)][:1]
    return (
        norms[norms <= HARMFUL_SPIKE * lower_median(norms)][-_MOST_NORMS:].tolist()
        if len(norms)
        else []
    )


def usual_norm(run: Run) -> float:
    """The median, unless the norms spent most of the run far above where they began."""
    norms = run.raw_norm[run.raw_norm > 0]
    if not len(norms):
        return math.nan
    usual = min(lower_median(norms), lower_median(norms[: max(5, tenth(norms))]))
    opening = lower_median(norms[:5])
    return opening if usual > HARMFUL_SPIKE**4 * opening else usual


def first_bad_epoch(outcome: Outcome) -> Optional[Epoch]:
    """The first of the epochs at the end that are far worse than an earlier one."""
    epochs, bad = outcome.epochs, None
    for i in reversed(range(len(epochs))):
        if not _is_bad(epochs[i], epochs[:i], outcome):
            break
        bad = epochs[i]
    return bad


def has_learnt_nothing(outcome: Outcome, first_loss: float, last_loss: float) -> bool:
    """Whether an accuracy, or the like, never reached 25%, and the loss has hardly fallen."""
    scores = [epoch.score for epoch in outcome.epochs if epoch.score is not None]
    is_low = outcome.higher_is_better and bool(scores) and all(0 <= each < 0.25 for each in scores)
    return is_low and not last_loss < 0.75 * first_loss


def lower_median(values: np.ndarray) -> float:
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])


def tenth(values: np.ndarray) -> int:
    return max(1, len(values) // 10)


def final_loss(run: Run) -> Optional[float]:
    """The median over the last stretch of steps, or else the last epoch's."""
    losses = run.loss[~np.isnan(run.loss)]
    if len(losses):
        return lower_median(losses[-_stretch(losses) :])
    return run.outcome.epochs[-1].loss if run.outcome.epochs else None


def _stretch(values: np.ndarray) -> int:
    """Enough steps for a median to see through the noise between batches."""
    return max(min(25, tenth(values)), min(3, len(values)), len(values) // 200)


def _stretches(losses: np.ndarray) -> np.ndarray:
    """One sorted row for each stretch, counted from the end."""
    size = _stretch(losses)
    return np.sort(losses[len(losses) % size :].reshape(-1, size), axis=1)


def _levels(stretches: np.ndarray) -> np.ndarray:
    return stretches[:, (stretches.shape[1] - 1) // 2]


def _lowest_level(run: Run, start: int) -> float:
    losses = run.loss[start:]
    return float(_levels(_stretches(losses[~np.isnan(losses)])).min())


def _loss_diverged(run: Run) -> Optional[Trouble]:
    known = np.flatnonzero(~np.isnan(run.loss))
    losses = run.loss[known]
    stretches = _stretches(losses)
    levels = _levels(stretches)
    first, last = lower_median(losses[:3]), float(levels[-1])
    best = min(first, float(levels.min()))
    if run.outcome.error is not None:  # The last few steps may be all that shows.
        stopped_by_it = "NonFinite" in run.outcome.error and losses[-1] == math.inf
        last = math.inf if stopped_by_it else max(last, lower_median(losses[-3:]))
    if best == math.inf:
        return Trouble(int(run.step[known[0]]), "diverged", "The loss was never finite.")
    calm = stretches[levels.argmin()]
    noise = lower_median(np.abs(calm - best)) if levels.min() == best else 0.0
    margin = max(0.5 * (first - best), 0.5 * abs(best), 4 * noise)
    if not last - best > margin or (last < math.inf and len(losses) < 4):
        return None

    # The trouble is the ending in which bad losses most outnumber good ones.
    is_bad = losses > best + max(margin, 0.7 * (min(last, first) - best))
    surplus = np.cumsum(np.where(is_bad, 1.0, -1.01)[::-1])
    index = known[len(losses) - 1 - int(surplus.argmax())]
    usual = usual_norm(run)
    if run.loss[index] < math.inf or (index and run.raw_norm[index - 1] > HARMFUL_SPIKE * usual):
        index = max(0, index - 1)  # A loss is measured on the weights that the step before left.
    while index and run.raw_norm[index - 1] > HARMFUL_SPIKE * usual:
        index -= 1
    ending = f"rose to {last:.3g}" if last < math.inf else "stopped being finite"
    return Trouble(int(run.step[index]), "diverged", f"The loss had been {best:.3g}, and {ending}.")


def _norms_exploded(run: Run) -> Optional[Trouble]:
    usual, live = usual_norm(run), np.flatnonzero(run.skipped | (run.raw_norm > 0))
    if not len(live):
        return None
    is_bad = ~(run.raw_norm[live] <= HARMFUL_SPIKE * usual)
    if run.outcome.error is None:  # A rule that holds the norms down may keep such a run healthy.
        late = live[-max(3, tenth(live)) :]
        has_grown = len(live) > 3 and np.mean(~(run.norm[late] <= HARMFUL_SPIKE**2 * usual)) > 0.5
        if not has_grown or run.outcome.epochs:
            return None
    elif not is_bad[-5:].any():
        return None
    is_bad = is_bad[: np.flatnonzero(is_bad)[-1] + 1]
    surplus = np.cumsum(np.where(is_bad, 1.0, -0.26)[::-1])
    step = int(run.step[live[len(is_bad) - 1 - int(surplus.argmax())]])
    return Trouble(step, "diverged", "The gradients exploded, and did not come back.")


def _epochs_diverged(run: Run) -> Optional[Trouble]:
    epoch = first_bad_epoch(run.outcome)
    if epoch is None:
        return None
    inside = np.flatnonzero(run.epoch >= epoch.number)
    spikes = inside[~(run.raw_norm[inside] <= HARMFUL_SPIKE * usual_norm(run))]
    step = int(run.step[(spikes if len(spikes) else inside)[0]] if len(inside) else run.step[0])
    if len(spikes) and run.epoch[spikes[0]] > epoch.number:
        step = int(run.step[inside[0]])
    return Trouble(step, "diverged", describe(epoch, run.outcome))


def describe(epoch: Epoch, outcome: Outcome) -> str:
    figures = [("training loss", epoch.loss), (f"validation {outcome.metric}", epoch.score)]
    shown = " and ".join(
        f"a {name} of {value:,.6g}" for name, value in figures if value is not None
    )
    return f"Epoch {epoch.number} ended with {shown}, far worse than before."


def _is_bad(epoch: Epoch, earlier: Sequence[Epoch], outcome: Outcome) -> bool:
    if epoch.loss == math.inf or epoch.score == math.inf:
        return True
    losses = [each.loss for each in earlier if each.loss is not None]
    scores = [each.score for each in earlier if each.score is not None]
    loss_rose = False
    if losses and epoch.loss is not None:
        best = min(losses)
        loss_rose = epoch.loss - best > max(0.5 * (losses[0] - best), 0.5 * abs(best))
    if not scores or epoch.score is None:
        return loss_rose
    if outcome.higher_is_better:
        return 0 <= epoch.score < 0.5 * max(scores) or (
            loss_rose and epoch.score < 0.9 * max(scores)
        )
    # A validation loss that rises while the training loss falls is only overfitting.
    return epoch.score > (1.5 if loss_rose else 100) * min(scores) > 0


def _dead(run: Run) -> Optional[Trouble]:
    """A run whose loss is back near its start, having exploded or with nothing to show for it."""
    losses, last = run.loss[~np.isnan(run.loss)], final_loss(run)
    epoch_losses = [epoch.loss for epoch in run.outcome.epochs if epoch.loss is not None]
    first = float(losses[0]) if len(losses) else min(epoch_losses[:2], default=math.nan)
    if last is None or not first > 0 or not (run.outcome.finished or run.outcome.epochs):
        return None
    is_high = run.loss > 3 * first
    explosions = np.flatnonzero(is_high[:-1] & is_high[1:] & ~run.skipped[:-1])
    spikes = np.flatnonzero(
        (run.norm > HARMFUL_SPIKE * usual_norm(run)) & ~run.clipped & ~run.skipped
    )
    outcome = run.outcome
    if has_learnt_nothing(outcome, first, last) and (outcome.finished or len(spikes)):
        evidence = (
            f"Validation {outcome.metric} is {outcome.score:.3g}, and the loss is {last:.3g}."
        )
    elif len(explosions) and last < math.inf and _lowest_level(run, explosions[0]) > 0.75 * first:
        peak = run.loss[np.isfinite(run.loss)].max()
        evidence = f"The loss began at {first:.3g}, exploded to {peak:.3g} and stays at {last:.3g}."
    else:
        return None
    start = min([*spikes[:1], *np.maximum(explosions[:1] - 1, 0)], default=0)
    return Trouble(int(run.step[start]), "dead", evidence)
