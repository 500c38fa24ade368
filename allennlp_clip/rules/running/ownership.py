"""Keeps one clipper object from serving two runs, which would mix their histories."""

import copy
import logging
from typing import Any

from allennlp_clip.rules.base import GradientClipper

logger = logging.getLogger(__name__)


def clipper_for_new_run(block: Any) -> GradientClipper:
    """
    Returns the block's clipper, or if another run has taken that object, a copy as it was before.
    """
    clipper = GradientClipper.from_config(block)
    own = clipper.runner
    if own.is_in_use:
        logger.warning(
            "This %s object already serves another optimizer or run. This one gets a copy of it, "
            "without that history.",
            type(clipper).__name__,
        )
        return unused_copy(clipper)
    own.initial_state = clipper.state_dict()
    own.is_in_use = True
    callbacks = clipper.run_settings.callbacks
    own.initial_callback_states = [copy.deepcopy(callback.state_dict()) for callback in callbacks]
    return clipper


def unused_copy(clipper: GradientClipper) -> GradientClipper:
    """Copies a clipper that `clipper_for_new_run` has returned, with the state that it had then."""
    copied = copy.deepcopy(clipper)
    copied.load_state_dict(copied.runner.initial_state or {})
    for callback, state in zip(
        copied.run_settings.callbacks, copied.runner.initial_callback_states
    ):
        callback.load_state_dict(copy.deepcopy(state))
    copied.runner.is_in_use = True
    return copied
