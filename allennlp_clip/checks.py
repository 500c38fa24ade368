"""Checks on single settings. Each error names the key, the value and what is allowed."""

import json
import math
import sys
from numbers import Integral, Real
from typing import Any, Callable, NoReturn, Sequence

from allennlp_clip.registry import ConfigurationError, Params

_OFF = (0, -1, math.inf, "inf")


def show(value: Any) -> str:
    """`value` as it would be written in a config."""
    return json.dumps(value, default=lambda v: v.params if isinstance(v, Params) else repr(v))


def refuse(key: str, value: Any, allowed: str) -> NoReturn:
    raise ConfigurationError(f"'{key}' is {show(value)}, but must be {allowed}.")


def number(key: str, value: Any, allowed: str, test: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        refuse(key, value, allowed)
    given: Any = value  # It may be an int too large to become a float.
    if not abs(given) <= sys.float_info.max or not test(float(given)):
        refuse(key, value, allowed)
    return float(value)


def positive(key: str, value: Any, alternative: str = "") -> float:
    return number(key, value, f"a finite number greater than 0{alternative}", lambda x: x > 0)


def limit(key: str, value: Any) -> float:
    """Other trainers take 0, null or infinity to mean that clipping is off."""
    means_off = value is None or (type(value) in (int, float, str) and value in _OFF)
    hint = ". To leave gradients unclipped, use {type: 'monitor'}" if means_off else ""
    return positive(key, value, hint)


def fraction(key: str, value: Any) -> float:
    return number(key, value, "a number between 0 and 1, both excluded", lambda x: 0 < x < 1)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(key, value, "true or false")
    return value


def whole(key: str, value: Any, least: int, alternative: str = "") -> int:
    allowed = f"a whole number of at least {least}{alternative}"
    checked = number(key, value, allowed, lambda x: least <= x < sys.maxsize and x.is_integer())
    return int(value) if isinstance(value, Integral) else int(checked)


def choice(key: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        refuse(key, value, "one of " + ", ".join(map(show, options)))
    return value


def norm_type(value: Any) -> float:
    if isinstance(value, (str, float)) and value in ("inf", math.inf):
        return math.inf
    return number("norm_type", value, 'a number of at least 1, or "inf"', lambda x: x >= 1)


def signed_name(key: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) < 2 or value[0] not in "+-":
        refuse(key, value, 'a name after + if higher is better or - if lower is, as in "+reward"')
    return value
