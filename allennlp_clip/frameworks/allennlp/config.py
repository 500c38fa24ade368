"""Checks on the trainer's block as a whole."""

import logging
import re
from difflib import SequenceMatcher
from numbers import Real
from typing import Any, Dict, Mapping

from allennlp.common.checks import ConfigurationError
from allennlp_clip import checks
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.config import blocks, run_settings

logger = logging.getLogger(__name__)


def is_limit(grad_norm: Any) -> bool:
    """
    Returns whether `grad_norm` is a limit, and not a flag that asks for the norm to be reported.
    """
    return grad_norm is not None and not isinstance(grad_norm, bool)


def check_unknown_keys(unknown: Mapping[str, Any]) -> None:
    """Refuses an unknown key of the trainer that looks like ours, and warns of any other."""
    refuse_near_misses(unknown)
    for key in unknown:
        if key != "run_sanity_checks":  # Deprecated, but AllenNLP still reads it.
            logger.warning("The trainer has no key '%s', so it has no effect.", key)


def refuse_near_misses(unknown: Mapping[str, Any]) -> None:
    """Refuses any key that looks like a misspelt `gradient_clipper`."""
    for key, value in unknown.items():
        word = key.lower()
        tail = re.sub(r"^grad(ient)?s?[_-]?", "", word)
        if (
            ("clip" in word and re.search("grad|norm|val|auto", word))
            or SequenceMatcher(None, tail, "clipper").ratio() >= 0.65
            or SequenceMatcher(None, word, "gradient_clipper").ratio() >= 0.87
        ):
            raise ConfigurationError(
                f"The trainer has no key '{key}' (set to {checks.show(value)}), so it would clip "
                "nothing. Did you mean 'gradient_clipper'? It takes a block such as "
                "{type: 'auto'} or {type: 'norm', max_norm: 1}."
            )


def check_beside_clipper(clipper: Any, settings: Mapping[str, Any]) -> None:
    """Checks the trainer's own `grad_norm` and `grad_clipping` against the block."""
    if not isinstance(clipper, GradientClipper):
        raise ConfigurationError(
            f"'gradient_clipper' is {checks.show(clipper)}, but must be a GradientClipper. Build "
            "one from a block with GradientClipper.from_config()."
        )
    grad_norm = settings.get("grad_norm")
    if is_limit(grad_norm) and not (isinstance(grad_norm, Real) and float(grad_norm) > 0):
        checks.refuse("grad_norm", grad_norm, "a number greater than 0, true or false")

    limit = settings.get("grad_clipping")
    if limit is not None and not clipper.only_watches():
        both = after_grad_clipping(limit, clipper.to_config())
        value = both["clippers"][0]
        raise ConfigurationError(
            f"'grad_clipping' is {checks.show(limit)}, but must be absent beside a "
            f"'gradient_clipper'. Remove it. Its equivalent is\n\n"
            f"    gradient_clipper: {checks.show(value)}\n\nand to keep both rules, use\n\n"
            f"    gradient_clipper: {checks.show(both)}\n"
        )


def after_grad_clipping(limit: Any, block: Any) -> Dict[str, Any]:
    """
    Returns one block that clamps as the trainer's `grad_clipping` does, and then applies `block`.
    """
    rule = blocks.as_settings(block)
    outermost = {key: rule.pop(key) for key in run_settings.KEYS if key in rule}
    return {
        "type": "chain",
        "clippers": [{"type": "value", "clip_value": limit}, rule],
        **outermost,
    }


def check_amp_dtype(amp_dtype: Any, use_amp: Any, has_block: bool) -> None:
    """Refuses an `amp_dtype` that is unknown, or that would have no effect."""
    if amp_dtype is None:
        return
    checks.choice("amp_dtype", amp_dtype, ["float16", "bfloat16"])
    if not (use_amp and has_block):
        lacking = "a gradient_clipper, such as {type: 'monitor'}" if use_amp else "use_amp: true"
        raise ConfigurationError(
            f"'amp_dtype' is {checks.show(amp_dtype)}, but has no effect without {lacking}."
        )


def check_engine(distributed: Any) -> None:
    """Refuses fairscale's FSDP on the CPU."""
    if not isinstance(distributed, Mapping):
        return
    engine = distributed.get("ddp_accelerator")
    devices = distributed.get("cuda_devices")
    name = engine.get("type") if isinstance(engine, Mapping) else engine
    if name == "fairscale_fsdp" and isinstance(devices, list) and -1 in devices:
        checks.refuse("cuda_devices", devices, "a list of GPUs: 'fairscale_fsdp' needs CUDA")


def refuse_trainer(name: str) -> ConfigurationError:
    """Returns the error for a trainer that would ignore the block."""
    return ConfigurationError(
        f"'gradient_clipper' is set, but the trainer {name} would ignore it. Use, or inherit "
        "from, allennlp_clip.ClippingGradientDescentTrainer in place of GradientDescentTrainer."
    )
