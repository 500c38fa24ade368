"""The one thing to do about a run, given its findings."""

from inspect import signature
from typing import Any, Collection, Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis import causes, criteria
from allennlp_clip.diagnosis.norms import HARMFUL_SPIKE, lower_median
from allennlp_clip.diagnosis.verdict import Verdict
from allennlp_clip.reporting import recipes
from allennlp_clip.reporting.clipping_findings import has_many_skips
from allennlp_clip.reporting.findings import overfitting, when
from allennlp_clip.reporting.layer_findings import LARGE_LOGIT
from allennlp_clip.reporting.run_rules import rule_classes
from allennlp_clip.rules.config import run_settings
from allennlp_clip.storage.log.outcome import Checkpoint
from allennlp_clip.storage.log.run import Run, rules_in

Block = Dict[str, Any]

_AUTO = {"type": "auto"}

# A rate that a run bore for a few steps on its way up is too high to stay at.
_SHARE_OF_LAST_HEALTHY, _SHARE_OF_FATAL = 1 / 3, 1 / 30

# Where no block is the cure, the finding's code and what is. The first that applies wins.
_WITHOUT_A_BLOCK = {
    "jump_on_resume": "Resume again, and load the model's weights along with the optimizer.",
    "suspects": "Look at the suspects below, and fix or remove those that are bad.",
    "nonfinite_module": "Fix the source of the non-finite values, which is named below.",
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


def recommend(verdict: Verdict, codes: Collection[str]) -> Recommendation:
    """Picks the one next step for a run, from its verdict and the codes of its findings."""
    run, trouble = verdict.run, verdict.trouble
    if run.mistakes:
        _, _, fix = next(iter(run.mistakes.values()))
        return Recommendation(fix)
    if causes.stands_still(verdict):
        return Recommendation("No block can cure this. Look for the cause among those named above.")
    if "not_learning" in codes and not causes.too_high_a_rate(verdict):
        return _try_other_rates(verdict)
    if trouble and trouble.code == "dead" and causes.has_never_moved(verdict):
        return _try_other_rates(verdict)
    if trouble is not None or causes.too_high_a_rate(verdict):
        return _go_back(verdict)
    for code in filter(codes.__contains__, _WITHOUT_A_BLOCK):
        return Recommendation(_WITHOUT_A_BLOCK[code])
    if "attention_logits_growing" in codes and "max_attention_logit" not in run.block:
        block = {**run.block, "max_attention_logit": LARGE_LOGIT}
        return _with_python(run, Recommendation("Limit the logits, with this block:", block))
    if not {"attention_logits_growing", "activations_growing"}.isdisjoint(codes):
        return Recommendation("Lower the rate, before the growth that is named below does harm.")
    if "overfitting" in codes:
        return _stop_earlier(verdict)
    if "learning_rate_too_high" in codes:
        text = "Keep the block, which makes up for the rate."
        if run.lowered_peak is None:  # Under SGD, no one rate does as well as its limits do.
            return Recommendation(text)
        rate = _as_setting(run, run.lowered_peak)
        more = f" Next time, ask for a learning rate of {rate:g}." if rate else ""
        return Recommendation(text + more, learning_rate=rate)
    if "too_low" in codes:
        usual = lower_median(run.norm[run.norm > 0])
        return Recommendation(
            f"Raise max_norm to about {usual:.2g}, unless you mean to normalise every gradient."
        )
    if "collapsed" in codes or "part_collapsed" in codes:
        return _with_python(run, _after_collapse(run))
    if "clipped_upstream" in codes:
        return Recommendation("Remove the other clipping, such as clip_grad_norm_.")
    if "nonfinite_loss" in codes or ("skips" in codes and has_many_skips(run)):
        return Recommendation(
            "Look for the cause of the non-finite values in those steps' batches."
        )
    if not _has_auto(run) and _spikes_did_harm(verdict, codes):
        text = "The run survived its spikes. To keep them from the next one, use:"
        return _with_python(run, Recommendation(text, _AUTO))
    if "stopped" in codes:
        return Recommendation("The gradients do not explain the stop. Fix its cause, and resume.")
    if "setback" in codes:
        return Recommendation("Look at what changed there. If nothing did, lower the rate.")
    if "cannot_judge" in codes or not verdict.has_learnt:
        return Recommendation(
            "Log a loss or a metric that measures progress, and name it, as in --metric +reward."
            if verdict.says_nothing or not verdict.series
            else "Log a validation score from before the first step on, or train for longer."
        )
    if "rolled_back" in codes:
        return Recommendation("Keep the block, which has saved this run.")
    return Recommendation("Change nothing.")


def healthy_checkpoints(verdict: Verdict) -> List[Checkpoint]:
    """Returns the checkpoints from before any trouble, newest first."""
    trouble = verdict.trouble
    if not verdict.was_ever_well and trouble:
        return []
    if not (trouble or verdict.has_a_setback) and causes.too_high_a_rate(verdict):
        return []  # It was made worse from the start.
    end = trouble.step if trouble else verdict.onset() if verdict.has_a_setback else np.inf
    return [
        checkpoint
        for checkpoint in reversed(verdict.run.outcome.checkpoints)
        if checkpoint.step < end
    ]


def block_for(verdict: Verdict) -> Optional[Block]:
    """
    Returns a block under which the run should not fail again, or `None` if it had that already.
    """
    run, cause = verdict.run, causes.too_high_a_rate(verdict)
    own = {key: run.block[key] for key in run_settings.KEYS if key in run.block}
    block: Block = {**(run.block if _has_auto(run) and "max_update" in run.block else _AUTO), **own}
    # Under SGD, the limits of 'auto' on the gradient hold the rate by themselves.
    if cause is not None and (run.optimizer_kind != "sgd" or _has_auto(run)):
        last, fatal = cause.last_healthy, cause.fatal
        ceiling = fatal * _SHARE_OF_FATAL if last is None else last * _SHARE_OF_LAST_HEALTHY
        ceiling = min(ceiling, block.get("max_learning_rate", ceiling))
        return {**block, "max_learning_rate": float(f"{ceiling:.2g}")}
    is_abrupt = cause is None and bool(run.rate_in_force) and run.optimizer_kind != "sgd"
    if (is_abrupt or _has_auto(run)) and run.block.get("on_divergence") != "rollback":
        return {**block, "on_divergence": "rollback"}
    return None if _has_auto(run) else block


def _go_back(verdict: Verdict) -> Recommendation:
    run, block, healthy = verdict.run, block_for(verdict), healthy_checkpoints(verdict)
    path = str(healthy[0].path) if healthy else None
    if block is None or verdict.is_stuck_on_gradients:
        text = (
            "No block can cure this. Look in that part of the model for an operation whose "
            "derivative is not finite, such as a root or a logarithm of 0."
            if verdict.is_stuck_on_gradients
            else "It failed under the block that we advise. Look at the data and the loss there."
        )
        return Recommendation(text, checkpoint=path)
    is_the_rate = causes.too_high_a_rate(verdict) and "max_learning_rate" in block
    rate = _as_setting(run, block["max_learning_rate"]) if is_the_rate else None
    how = f"at a learning rate of {rate:g}, with this block." if rate else "with this block."
    if healthy:
        text = f"Continue from the checkpoint at {when(run, healthy[0].step)}, {how}"
    elif not verdict.was_ever_well or not (verdict.trouble or verdict.has_a_setback):
        text = f"The run never trained well. Start again {how}"
    elif run.outcome.framework == "torch":
        text = f"Go back to before that step, and train {how}"
    else:
        text = f"No healthy checkpoint is left. Start again {how}"
    if healthy and is_the_rate:
        text += " It lowers the rate, which a checkpoint or a scheduler would otherwise set again."
    command = recipes.rescue_command(run) if healthy or not verdict.was_ever_well else None
    return _with_python(run, Recommendation(text, block, command, path, learning_rate=rate))


def _try_other_rates(verdict: Verdict) -> Recommendation:
    """Advises a higher and a lower rate, since a flat loss does not say which is wrong."""
    run = verdict.run
    rates = run.rate_in_force.values
    is_at_chance = verdict.trend and criteria.chance_level(verdict.trend)
    if len(rates) and causes.is_too_slow(verdict) and not is_at_chance:
        rate = _as_setting(run, 10 * float(rates.max()))
        return Recommendation("Train for longer, or at ten times the rate.", learning_rate=rate)
    return Recommendation(
        "The log cannot tell why. Check the labels and that the weights are not frozen. Then try a "
        "tenth of the rate and ten times it, and give clip-report all three runs."
    )


def _as_setting(run: Run, peak: float) -> Optional[float]:
    """
    Turns a rate in force into the value of the user's setting.

    `None` where the user's setting is not the schedule's peak.
    """
    setting, rates = run.outcome.settings.get("trainer.optimizer.lr"), run.series(run.learning_rate)
    is_scheduled = any("learning_rate_scheduler" in key for key in run.outcome.settings)
    is_another = is_scheduled and not (setting and rates and rates.values.max() <= 1.01 * setting)
    is_noam = run.outcome.settings.get("trainer.learning_rate_scheduler.type") == "noam"
    has_none = is_another or is_noam or run.noted("finds_its_own_rate") or not 0 < peak < np.inf
    return None if has_none else float(f"{peak:.2g}")


def _stop_earlier(verdict: Verdict) -> Recommendation:
    run, scores = verdict.run, overfitting(verdict)
    assert scores is not None
    steps, costs = scores.metric.costs
    cost_at = dict(zip(steps.tolist(), costs.tolist()))
    kept = [
        checkpoint
        for checkpoint in run.outcome.checkpoints
        if cost_at.get(checkpoint.step, np.inf) < costs[-1]
    ]
    best: Any = min(kept, key=lambda checkpoint: cost_at[checkpoint.step]).path if kept else None
    if run.outcome.framework == "allennlp" and (run.folder / "best.th").is_file():
        best = run.folder / "best.th"
    use = f"Use {best}. " if best else ""
    text = f"Next time stop at {when(run, scores.best_step)}, or add data or regularisation."
    return Recommendation(use + text, checkpoint=best and str(best))


def _with_python(run: Run, advice: Recommendation) -> Recommendation:
    if advice.block is None:
        return advice
    return advice._replace(python=recipes.python(run, advice.block, advice.checkpoint))


def _has_auto(run: Run) -> bool:
    return any(rule["type"] == _AUTO["type"] for rule in rules_in(run.block))


def fixed_limit(run: Run) -> Optional[Dict[str, Any]]:
    """
    Returns a limit at the median of the healthy norms.

    A diverging run cannot vouch for its later steps. So the opening steps set the scale, and norms
    far above it (an explosion) or far below it (dead units) are left out.
    """
    norms = run.raw_norm[run.raw_norm > 0]
    if not len(norms):
        return None
    opening = lower_median(norms[:5])
    healthy = norms[(norms <= HARMFUL_SPIKE * opening) & (norms >= opening / HARMFUL_SPIKE**2)]
    limit = float(f"{lower_median(healthy):.2g}")
    return {
        "block": {"type": "norm", "max_norm": limit},
        "would_clip": float(np.mean(run.raw_norm > limit)),
    }


def _spikes_did_harm(verdict: Verdict, codes: Collection[str]) -> bool:
    """Returns whether spikes in the norms left a mark on the loss."""
    if "unclipped_spikes" not in codes or verdict.series:
        return "loss_exploded" in codes or {"unclipped_spikes", "recovered"} <= set(codes)
    norms = verdict.run.norm[verdict.run.norm > 0]
    return norms.max() > HARMFUL_SPIKE * lower_median(norms[:5])


def _after_collapse(run: Run) -> Recommendation:
    """Names a key only if the rule has it, and it is not set."""
    rules = list(rules_in(run.block))
    if any(rule.get("as_published") for rule in rules):
        return Recommendation("Remove as_published, so that 'zclip' follows the rise in the norms.")
    has_floor = any("min_norm" in signature(rule).parameters for rule in rule_classes(run)[:1])
    if has_floor and not run.block.get("min_norm") and not run.parts:
        norms = run.norm[run.norm > 0]
        floor = lower_median(norms[-max(20, len(norms) // 10) :]) / 100
        if np.mean(norms[len(norms) // 2 :] < floor) > 0.05:
            block = {**run.block, "min_norm": float(f"{floor:.1g}")}
            return Recommendation("Keep the tiny norms out of the history, with this block:", block)
    if _has_auto(run):
        return Recommendation(
            "Most norms are near 0 and a few are not. Look for the cause in the loss."
        )
    return Recommendation("Use a rule that follows the usual norm:", _AUTO)
