"""Checks on single settings. Each error names the key, the value and what is allowed."""

import json
import math
import sys
from numbers import Integral, Real
from typing import Any, Callable, NoReturn, Sequence

from allennlp_clip.registry import ConfigurationError, Params

_OFF = (0, -1, math.inf, "inf")


def show(value: Any) -> str:
    """Returns `value` as it would be written in a config."""
    return json.dumps(value, default=lambda v: v.params if isinstance(v, Params) else repr(v))


def refuse(key: str, value: Any, allowed: str) -> NoReturn:
    """Raises a `ConfigurationError` that names the key, its value and what is `allowed`."""
    raise ConfigurationError(f"'{key}' is {show(value)}, but must be {allowed}.")


def number(key: str, value: Any, allowed: str, test: Callable[[float], bool]) -> float:
    """
    Returns `value` as a float if it is a finite number that passes `test`, and else refuses it.
    """
    if isinstance(value, bool) or not isinstance(value, Real):
        refuse(key, value, allowed)
    given: Any = value  # It may be an int too large to become a float.
    if not abs(given) <= sys.float_info.max or not test(float(given)):
        refuse(key, value, allowed)
    return float(value)


def positive(key: str, value: Any, alternative: str = "") -> float:
    """Accepts a finite number above 0. `alternative` adds to the message what else is allowed."""
    return number(key, value, f"a finite number greater than 0{alternative}", lambda x: x > 0)


def limit(key: str, value: Any) -> float:
    """
    Accepts a clipping threshold. For 0, null or infinity, which mean "off" elsewhere, it suggests
    `monitor`.
    """
    means_off = value is None or (type(value) in (int, float, str) and value in _OFF)
    hint = ". To leave gradients unclipped, use {type: 'monitor'}" if means_off else ""
    return positive(key, value, hint)


def fraction(key: str, value: Any) -> float:
    """Accepts a number between 0 and 1, both excluded."""
    return number(key, value, "a number between 0 and 1, both excluded", lambda x: 0 < x < 1)


def flag(key: str, value: Any) -> bool:
    """Accepts true or false."""
    if not isinstance(value, bool):
        refuse(key, value, "true or false")
    return value


def whole(key: str, value: Any, least: int, alternative: str = "") -> int:
    """Accepts a whole number of at least `least`."""
    allowed = f"a whole number of at least {least}{alternative}"
    checked = number(key, value, allowed, lambda x: least <= x < sys.maxsize and x.is_integer())
    return int(value) if isinstance(value, Integral) else int(checked)


def choice(key: str, value: Any, options: Sequence[str]) -> str:
    """Accepts one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        refuse(key, value, "one of " + ", ".join(map(show, options)))
    return value


def norm_type(value: Any) -> float:
    """Accepts the order of a norm: a number of at least 1, or "inf"."""
    if isinstance(value, (str, float)) and value in ("inf", math.inf):
        return math.inf
    return number("norm_type", value, 'a number of at least 1, or "inf"', lambda x: x >= 1)


def signed_name(key: str, value: Any) -> str:
    """Accepts a metric's name after + or -."""
    if not isinstance(value, str) or len(value) < 2 or value[0] not in "+-":
        refuse(key, value, 'a name after + if higher is better or - if lower is, as in "+reward"')
    return value
