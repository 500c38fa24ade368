"""Tells the user what a resumed run has kept, and gives a start to rules that are new to it."""

import logging
from typing import List

from allennlp_clip.loop.adoption import Adopted
from allennlp_clip.rule_api.base import GradientClipper

logger = logging.getLogger(__name__)


def warn_of_empty_history() -> None:
    logger.warning(
        "The run was resumed without the state of a gradient clipper, so the clipper's "
        "history starts empty."
    )


def warn_of_old_state(steps: int) -> None:
    logger.warning(
        "The gradient clipper's saved state is from step %d, and older than the optimizer's: the "
        "run has gone on without the clipper since. Its history lacks those steps.",
        steps,
    )


def warn_of_changed_block(clipper: GradientClipper, adopted: Adopted) -> None:
    kept = " and ".join(f"the history of '{name}'" for name in adopted.kept)
    logger.warning(
        "The block has changed since the checkpoint, and is now %r. It keeps the count of "
        "steps and the step log, and %s.",
        clipper,
        kept or "no rule's history",
    )


def start_from_norms(rules: List[GradientClipper], norms: List[float]) -> None:
    for rule in rules:
        if norms and rule.start_from(norms):
            logger.warning(
                "'%s' starts from the %d healthy norms in the step log, whose median is %.3g.",
                rule.bookkeeping.type_name,
                len(norms),
                sorted(norms)[len(norms) // 2],
            )
