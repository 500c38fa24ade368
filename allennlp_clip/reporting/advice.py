"""The one thing to do about a run, given its findings."""

import shlex
from typing import Any, Collection, Dict, NamedTuple, Optional

import numpy as np

from allennlp_clip.health.checkpoints import healthy_checkpoints
from allennlp_clip.health.verdict import HARMFUL_SPIKE, Trouble, lower_median
from allennlp_clip.reporting.findings import rate_excess
from allennlp_clip.runlog.run import Run, rules_in

Block = Dict[str, Any]

_AUTO = {"type": "auto"}


class Recommendation(NamedTuple):
    text: str
    block: Optional[Block] = None
    command: Optional[str] = None


def recommend(run: Run, trouble: Optional[Trouble], codes: Collection[str]) -> Recommendation:
    types = [rule["type"] for rule in rules_in(run.block)]
    if trouble is not None and "auto" in types and run.clipped.any():
        return Recommendation(
            "Lower the learning rate, and look for the cause in the loss or the data: the run "
            "failed although 'auto' was clipping it."
        )
    if trouble is not None:
        return _start_over(run)
    if "suspects" in codes:
        return Recommendation("Look at the suspects above, and mend or remove those that are bad.")
    if "learning_rate_too_high" in codes:
        return Recommendation(
            f"Divide the learning rate by about {rate_excess(run):.2g}. The block makes up for it "
            "meanwhile, so this run is sound."
        )
    if "too_low" in codes:
        usual = lower_median(run.norm[run.norm > 0])
        return Recommendation(
            f"Raise max_norm to about {usual:.2g}, unless you mean to normalise every gradient."
        )
    if "collapsed" in codes or "part_collapsed" in codes:
        return _after_collapse(run)
    if "nonfinite_loss" in codes:
        return Recommendation("Look for the cause of the non-finite loss in those steps' batches.")
    if (
        "auto" not in types
        and {"loss_exploded", "unclipped_spikes"} & set(codes)
        and _spikes_did_harm(run, codes)
    ):
        return Recommendation(
            "The run survived its spikes. To keep them from the next one, use:", _AUTO
        )
    if "stopped" in codes:
        return Recommendation("The gradients do not explain the stop. Mend its cause, and resume.")
    return Recommendation("Change nothing.")


def fixed_limit(run: Run) -> Optional[Dict[str, Any]]:
    """
    A limit at the median of the healthy norms.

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


def _start_over(run: Run) -> Recommendation:
    checkpoints = healthy_checkpoints(run.folder, run, run.outcome)
    if checkpoints:
        folder = run.folder if run.folder.name not in ("", "..") else run.folder.resolve()
        paths = (
            shlex.quote(f"./{path}" if path.startswith("-") else path)
            for path in (str(folder), f"{folder}-rescued")
        )
        command = "allennlp clip-rescue {} -s {}".format(*paths)
        step = checkpoints[0].steps(run)
        return Recommendation(
            f"Continue from the checkpoint at step {step}, with this block:", _AUTO, command
        )
    if (run.folder / "config.json").is_file() and "trainer.optimizer.type" in run.outcome.settings:
        return Recommendation("No healthy checkpoint is left. Start again with this block:", _AUTO)
    return Recommendation("Go back to before that step, and train with this block:", _AUTO)


def _spikes_did_harm(run: Run, codes: Collection[str]) -> bool:
    """Norms that are merely above the late, small ones of a converged run are no spikes."""
    norms = run.norm[run.norm > 0]
    return "loss_exploded" in codes or norms.max() > HARMFUL_SPIKE * lower_median(norms[:5])


def _after_collapse(run: Run) -> Recommendation:
    """Names a key only if the rule has it, and it is not set."""
    rules = list(rules_in(run.block))
    if any(rule.get("as_published") for rule in rules):
        return Recommendation("Remove as_published, so that 'zclip' follows the rise in the norms.")
    if run.rule == "autoclip" and not run.block.get("min_norm") and not run.parts:
        norms = run.norm[run.norm > 0]
        floor = lower_median(norms[-max(20, len(norms) // 10) :]) / 100
        if np.mean(norms[len(norms) // 2 :] < floor) > 0.05:
            block = {**run.block, "min_norm": float(f"{floor:.1g}")}
            return Recommendation("Keep the tiny norms out of the history, with this block:", block)
    if any(rule["type"] == "auto" for rule in rules):
        return Recommendation(
            "Most norms are near 0 and a few are not. Look for the cause in the loss."
        )
    return Recommendation("Use a rule that follows the usual norm:", _AUTO)
