"""The format of saved state: plain data that `torch.load` accepts, under a version number."""

from typing import Any, Mapping

import numpy as np
import torch
from allennlp.common.checks import ConfigurationError

FORMAT_VERSION = 1


def check_version(state: Any, what: str) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise ConfigurationError(
            f"The saved state of {what} has no valid format_version, so it is damaged or did not "
            "come from allennlp_clip."
        )
    if version > FORMAT_VERSION:
        raise ConfigurationError(
            f"The saved state of {what} has format_version {version}, which is newer than the "
            f"{FORMAT_VERSION} that this allennlp_clip reads. Upgrade allennlp_clip."
        )


def check_same(key: str, saved: Any, current: Any) -> None:
    if saved != current:
        raise ConfigurationError(
            f"The saved state is from a gradient clipper whose {key} is {saved!r}, but this one's "
            f"is {current!r}. Resume with the block that wrote it, or start a new run."
        )


def plain_copy(value: Any, place: str) -> Any:
    """A deep copy of `value`. Refuses what would be saved without complaint but never load."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(plain_copy(item, place) for item in value)
    if type(value) is dict:
        return {plain_copy(k, place): plain_copy(v, f"{place}[{k!r}]") for k, v in value.items()}
    raise TypeError(
        f"{place} holds a {type(value).__name__}, which a checkpoint cannot restore. Use numbers, "
        "strings, tensors, lists and dicts."
    )
