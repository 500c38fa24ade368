"""
What the adapters share.

This folder has no `__init__.py`, on purpose: AllenNLP imports every subpackage of a plugin, and an
adapter may be imported only where its framework is installed.
"""

import logging
from typing import Any, Dict, NoReturn, Optional

from allennlp_clip import checks
from allennlp_clip.gradients.optim.skipping import already_attached
from allennlp_clip.patching import Patches
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.storage import encoding

logger = logging.getLogger(__name__)

STATE_KEY = "gradient_clipping"
"""Where a framework's checkpoint holds our state."""

_MARK = "_allennlp_clip_is_attached"


def claim(owner: Any, patches: Patches) -> None:
    """Marks a trainer or an engine as ours, and refuses a second block, which would clip again."""
    if _MARK in vars(owner):
        raise already_attached(owner)
    vars(owner)[_MARK] = True
    patches.on_removal(lambda: vars(owner).pop(_MARK))


def check_own_clipping(setting: str, limit: Any) -> None:
    """Accepts a framework's limit on the norm if it is off, or at the default of 1."""
    if limit == 1:
        logger.warning("%s is at its default of 1.0, and is turned off: the block clips.", setting)
    elif limit is not None and limit > 0:
        refuse_own_clipping(setting, limit, "norm")


def refuse_own_clipping(setting: str, limit: float, rule: str) -> NoReturn:
    """Refuses a framework's own limit, and shows the block that does the same."""
    block = {"type": rule, "max_norm" if rule == "norm" else "clip_value": limit}
    raise ConfigurationError(
        f"{setting} is {limit}, and would clip beside the gradient clipper. Remove it. Its "
        f"equivalent is the block\n\n    {checks.show(block)}\n\nand to keep both rules, use\n\n"
        f'    {{"type": "chain", "clippers": [{checks.show(block)}, <your block>]}}\n'
    )


def refuse(framework: str, feature: str, reason: str) -> NoReturn:
    """Raises the error for a feature of a framework under which we cannot clip rightly."""
    raise ConfigurationError(f"Gradient clipping refuses {framework}'s {feature}: {reason}.")


def require_hooks(framework: str, owner: Any, *names: str) -> None:
    """Raises a clear error if this version of a framework lacks an attribute that we use."""
    for name in names:
        if not hasattr(owner, name):
            raise ConfigurationError(
                f"Gradient clipping relies on {type(owner).__name__}.{name}, which this version "
                f"of {framework} lacks. docs/frameworks.md lists the versions that are tested."
            )


def state_as_text(pipeline: Pipeline, **more: Any) -> str:
    """Returns the pipeline's state as one string, which fits even a checkpoint that is JSON."""
    return encoding.dumps({**pipeline.state_dict(), **more}, "The gradient clipper's state")


def state_from_text(text: Optional[str]) -> Optional[Dict[str, Any]]:
    """Reads the result of `state_as_text`, if there is any."""
    return encoding.loads(text) if text else None
