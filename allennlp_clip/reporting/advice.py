"""The one thing to do about a run, given its diagnosis and its findings."""

import math
from typing import Any, Collection, Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis.curve import WHAT_TO_LOOK_AT
from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.series import lower_median
from allennlp_clip.diagnosis.thresholds import EXPLOSION, RATE_CHANGE_FACTOR
from allennlp_clip.reporting import recipes
from allennlp_clip.reporting.layer_findings import LARGE_LOGIT
from allennlp_clip.reporting.run import Checkpoint, Run
from allennlp_clip.storage.log.reader import LoggedSteps, rules_in

Block = Dict[str, Any]

RUN_KEYS = (
    *("on_nonfinite", "max_consecutive_skips", "log_examples", "log_parts_every"),
    *("max_learning_rate", "on_divergence", "divergence_metric", "log_activations_every"),
    *("max_attention_logit", "callbacks", "ignore_checks"),
)
"""The keys that any outermost block takes. Their own module needs torch, which the report lacks."""

_AUTO = {"type": "auto"}

# A rate that a run bore for a few steps on its way up is too high to stay at.
_SHARE_OF_HEALTHY_RATE, _SHARE_OF_FATAL_RATE = 1 / 3, 1 / 30

# For each finding that needs no block, what to do. The first that applies wins.
_IN_WORDS = {
    "suspects": "Look at the suspects below, and fix or remove those that are bad.",
    "nonfinite_module": "Fix the source of the non-finite values, which is named below.",
    "attention_logits_growing": "Lower the rate, before the growth that is named below does harm.",
    "activations_growing": "Lower the rate, before the growth that is named below does harm.",
    "clipped_upstream": "Remove the other clipping, such as clip_grad_norm_.",
    "nonfinite_loss": "Look for the cause of the non-finite values in those steps' batches.",
    "skips": "Look for the cause of the non-finite values in those steps' batches.",
    "not_learning": "The log cannot tell why. Check the labels and that the weights are not "
    "frozen. Then try a tenth of the rate and ten times it, and give clip-report all three runs.",
    "setback": "Look at what changed there. If nothing did, lower the rate. If the loss rises by "
    "design, log a validation score.",
    "unreadable": "Repair what could not be read, or give clip-report another of the run's logs.",
}


class Recommendation(NamedTuple):
    """What to do next, in words and, where that applies, as a block and a command."""

    text: str
    block: Optional[Block] = None
    command: Optional[str] = None
    checkpoint: Optional[str] = None
    """A path that the run's own framework can resume from."""
    python: Optional[str] = None
    """Outside AllenNLP, the lines that use the block and the checkpoint."""
    learning_rate: Optional[float] = None
    """The one value to put in the user's own setting next time."""


def recommend(run: Run, diagnosis: Diagnosis, codes: Collection[str]) -> Recommendation:
    """Picks the one next step for a run, from its diagnosis and the codes of its findings."""
    advice = _for_a_cause(run, diagnosis, codes) or _for_the_block(run, codes)
    if advice is not None:
        return advice._replace(python=recipes.python(run, advice.block, advice.checkpoint))
    for code in filter(codes.__contains__, _IN_WORDS):
        return Recommendation(_IN_WORDS[code])
    if diagnosis.code == "overfitting":
        return _stop_earlier(run, diagnosis.since - 1)
    if "learning_rate_too_high" in codes and run.log is not None:
        # Under SGD, no one rate does as well as the block's limits do.
        rate = _as_setting(run, run.log.lowered_peak or 0)
        more = f" Next time, ask for a learning rate of {rate:g}." if rate else ""
        return Recommendation(
            f"Keep the block, which makes up for the rate.{more}", learning_rate=rate
        )
    if "stopped" in codes and diagnosis.code != "healthy":
        return Recommendation("The curves do not explain the stop. Fix its cause, and resume.")
    if diagnosis.code == "cannot_judge":
        return Recommendation(
            "Log a validation score from before the first step on, or a reward. If the log has "
            "one, name it, as in --metric +reward."
        )
    if "rolled_back" in codes:
        return Recommendation("Keep the block, which has saved this run.")
    checked = [run.training.name, run.validation and f"validation {run.validation.name}"]
    names = " and the ".join(filter(None, checked))
    return Recommendation(f"Change nothing, as far as the {names} can show.")


def healthy_checkpoints(run: Run, diagnosis: Diagnosis) -> List[Checkpoint]:
    """Returns the checkpoints from before any trouble, newest first."""
    is_in_trouble = diagnosis.has_failed or diagnosis.code == "setback"
    end = diagnosis.since if is_in_trouble else math.inf
    return [checkpoint for checkpoint in reversed(run.checkpoints) if checkpoint.step < end]


def block_for(run: Run, diagnosis: Diagnosis) -> Optional[Block]:
    """Returns a block under which the run should not fail again, or `None` if it had that."""
    has_auto = _has_auto(run)
    cause = diagnosis.cause if diagnosis.blames_the_rate else None
    own = {key: run.block[key] for key in RUN_KEYS if key in run.block}
    block: Block = {**(run.block if has_auto and "max_update" in run.block else _AUTO), **own}
    is_sgd = run.optimizer_kind == "sgd"  # The limits of 'auto' then hold the rate by themselves.
    if cause is not None and cause.fatal_rate and (has_auto or not is_sgd):
        ceiling = (
            cause.healthy_rate * _SHARE_OF_HEALTHY_RATE or cause.fatal_rate * _SHARE_OF_FATAL_RATE
        )
        ceiling = min(ceiling, block.get("max_learning_rate", ceiling))
        return {**block, "max_learning_rate": float(f"{ceiling:.2g}")}
    is_unexplained = (
        cause is None and not run.is_at_the_start(diagnosis.since) and bool(run.rate) and not is_sgd
    )
    if (is_unexplained or has_auto) and run.block.get("on_divergence") != "rollback":
        return {**block, "on_divergence": "rollback"}
    return None if has_auto else block


def fixed_limit(log: LoggedSteps) -> Optional[Dict[str, Any]]:
    """
    Returns a limit at the median of the healthy norms.

    A diverging run cannot vouch for its later steps. So the opening steps set the scale, and norms
    far above it (an explosion) or far below it (dead units) are left out.
    """
    norms = log.raw_norm[log.raw_norm > 0]
    if not len(norms):
        return None
    opening = lower_median(norms[:5])
    healthy = norms[(norms <= EXPLOSION * opening) & (norms >= opening / EXPLOSION**2)]
    limit = float(f"{lower_median(healthy):.2g}")
    would_clip = float(np.mean(log.raw_norm > limit))
    return {"block": {"type": "norm", "max_norm": limit}, "would_clip": would_clip}


def _for_a_cause(
    run: Run, diagnosis: Diagnosis, codes: Collection[str]
) -> Optional[Recommendation]:
    """Returns the advice for a mistake, a failure or a proven cause."""
    since = run.when(diagnosis.since)
    if run.log is not None and run.log.mistakes:
        return Recommendation(next(iter(run.log.mistakes.values()))[2])
    if "jump_on_resume" in codes:
        return Recommendation(
            "Resume again, and load the model's weights along with the optimizer."
        )
    if diagnosis.idle is not None:
        return Recommendation(WHAT_TO_LOOK_AT[diagnosis.idle])
    if run.loss and (run.loss.values == math.inf).all() and run.log is not None:
        return Recommendation("Look at the labels: if all are masked, the loss is 0 / 0.")
    if diagnosis.blames_the_data:
        end = f"to step {diagnosis.until}" if diagnosis.until else "on"
        text = f"Look at the data from {since} {end}, and fix or remove what is bad."
        path = (
            None if diagnosis.code == "bad_data" else _newest(healthy_checkpoints(run, diagnosis))
        )
        return Recommendation(
            f"{text} Then continue from {path}." if path else text, checkpoint=path
        )
    if diagnosis.has_failed and not diagnosis.cause and _looks_like_noise(run, diagnosis):
        return Recommendation(
            f"At a steady rate, the loss leapt back to its start, as when labels turn to noise. So "
            f"look first at the data from {since} on.",
            checkpoint=_newest(healthy_checkpoints(run, diagnosis)),
        )
    return _go_back(run, diagnosis) if diagnosis.has_failed or diagnosis.blames_the_rate else None


def _go_back(run: Run, diagnosis: Diagnosis) -> Recommendation:
    """
    Returns the advice for a run that broke: where to go on from, at what rate, with what block.
    """
    block = block_for(run, diagnosis)
    healthy = healthy_checkpoints(run, diagnosis)
    if run.log is not None and diagnosis.is_nonfinite and not _has_risen(run, diagnosis.since):
        name = run.log.words[run.log.largest[-1]]
        text = (
            f"No block can cure this. Look near {name!r} for an operation whose derivative is not "
            "finite, such as a root or a logarithm of 0."
        )
        return Recommendation(text, checkpoint=_newest(healthy))
    if block is None:
        text = "It failed under the block that we advise. Look at the data and the loss there."
        return Recommendation(text, checkpoint=_newest(healthy))
    rate = (
        _as_setting(run, block.get("max_learning_rate", 0)) if diagnosis.blames_the_rate else None
    )
    at_the_rate = f"at a learning rate of {rate:g}" if rate else ""
    if run.framework is not None:
        how = f"{at_the_rate}, with this block".lstrip(", ")
    elif diagnosis.blames_the_rate:
        how = at_the_rate or "at a tenth of the learning rate"
    else:
        how = "with the gradients clipped and a lower learning rate"
    since = run.when(diagnosis.since)
    was_never_well = run.is_at_the_start(diagnosis.since)
    if healthy:
        text = f"Continue from the checkpoint at {run.when(healthy[0].step)}, {how}."
    elif was_never_well:
        text = f"The run never trained well. Start again {how}."
    elif run.checkpoints:
        text = f"No checkpoint here is from before {since}. Start again {how}."
    else:
        text = f"Go back to a checkpoint from before {since}, if you have one, and train {how}."
    if healthy and diagnosis.blames_the_rate and "max_learning_rate" in block:
        text += " It lowers the rate, which a checkpoint or a scheduler would otherwise set again."
    command = recipes.rescue_command(run) if healthy or was_never_well else None
    return Recommendation(text, block, command, _newest(healthy), learning_rate=rate)


def _for_the_block(run: Run, codes: Collection[str]) -> Optional[Recommendation]:
    """Returns the advice for a block that is set wrongly. It names only keys that the rule has."""
    log = run.log
    if log is None:
        return None
    if "attention_logits_growing" in codes and "max_attention_logit" not in run.block:
        block = {**run.block, "max_attention_logit": LARGE_LOGIT}
        return Recommendation("Limit the logits, with this block:", block)
    norms = log.norm[log.norm > 0]
    if "too_low" in codes:
        return Recommendation(
            f"Raise max_norm to about {lower_median(norms):.2g}, unless you mean to normalise "
            "every gradient."
        )
    if "collapsed" not in codes:
        return None
    if any(rule.get("as_published") for rule in rules_in(run.block)):
        return Recommendation("Remove as_published, so that 'zclip' follows the rise in the norms.")
    if log.rule == "autoclip" and not run.block.get("min_norm") and not log.parts:
        floor = lower_median(norms[-max(20, len(norms) // 10) :]) / 100
        if np.mean(norms[len(norms) // 2 :] < floor) > 0.05:
            block = {**run.block, "min_norm": float(f"{floor:.1g}")}
            return Recommendation("Keep the tiny norms out of the history, with this block:", block)
    if _has_auto(run):
        return Recommendation("Most norms are near 0 and a few are not. Look at the loss for why.")
    return Recommendation("Use a rule that follows the usual norm:", _AUTO)


def _stop_earlier(run: Run, best_step: int) -> Recommendation:
    kept = [checkpoint for checkpoint in run.checkpoints if checkpoint.step < run.last_step]
    best = min(kept, key=lambda checkpoint: abs(checkpoint.step - best_step)).path if kept else None
    if run.framework == "allennlp" and (run.folder / "best.th").is_file():
        best = run.folder / "best.th"
    text = f"Next time stop at {run.when(best_step)}, or add data or regularisation."
    return Recommendation(
        f"Use {best}. {text}" if best else text, checkpoint=str(best) if best else None
    )


def _as_setting(run: Run, peak: float) -> Optional[float]:
    """Returns a rate as the value of the user's setting, unless that is not the schedule's peak."""
    settings, rates = run.settings, run.rate
    setting = settings.get("trainer.optimizer.lr")
    is_scheduled = any("learning_rate_scheduler" in key for key in settings)
    is_another = is_scheduled and not (setting and rates and rates.values.max() <= 1.01 * setting)
    is_noam = settings.get("trainer.learning_rate_scheduler.type") == "noam"
    finds_its_own = run.log is not None and run.log.noted("finds_its_own_rate")
    has_none = is_another or is_noam or finds_its_own or not 0 < peak < np.inf
    return None if has_none else float(f"{peak:.2g}")


def _looks_like_noise(run: Run, diagnosis: Diagnosis) -> bool:
    """Returns whether the loss leapt to about its first level, at a rate that had not risen."""
    before = run.rate.between(0, diagnosis.since - 1)
    after = run.rate.between(diagnosis.since)
    if not (diagnosis.is_sudden and before and after and run.loss):
        return False
    is_steady = after.values.max() < RATE_CHANGE_FACTOR * np.median(before.values)
    return bool(is_steady and diagnosis.level < 2 * run.loss.values[0])


def _has_risen(run: Run, step: int) -> bool:
    """Returns whether the loss, from a step on, is unknown or higher than it had ever been."""
    before = run.loss.between(0, step - 1).values
    after = run.loss.between(step).values
    return not len(after) or after.max() > before.max(initial=after[0] if step <= 1 else -np.inf)


def _newest(checkpoints: List[Checkpoint]) -> Optional[str]:
    return str(checkpoints[0].path) if checkpoints else None


def _has_auto(run: Run) -> bool:
    return any(rule["type"] == _AUTO["type"] for rule in rules_in(run.block))
