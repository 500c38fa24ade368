"""Builds a clipper from a config block, and writes one back as a block."""

import difflib
import inspect
import math
from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Tuple

from allennlp.common import Params, Registrable
from allennlp.common.checks import ConfigurationError
from allennlp.common.from_params import construct_arg

from allennlp_clip import checks
from allennlp_clip.clippers import nonfinite

MAX_DEPTH = 8


class _Key(NamedTuple):
    parameter: inspect.Parameter
    ours: bool
    """Our constructors check raw values, with better messages than FromParams gives."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says where in the config a `ConfigurationError` arose."""
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"{place}: {error.message}") from None


def as_settings(block: Any) -> Dict[str, Any]:
    if isinstance(block, Params):
        block = block.params
    if isinstance(block, str):
        return {"type": block}
    if not isinstance(block, Mapping):
        raise ConfigurationError(
            f"the block is {checks.show(block)}, but must be an object such as "
            "{type: 'autoclip'} or {type: 'norm', max_norm: 1}."
        )
    return dict(block)


def build(base: Any, requested: type, block: Any) -> Any:
    """`requested` is the class that `from_params` was called on, which may stand in for `type`."""
    settings = as_settings(block)
    cls, constructor = _resolve(base, requested, settings.pop("type", None))
    policy = {key: settings.pop(key) for key in nonfinite.DEFAULTS if key in settings}
    keys, name = _keys(cls, constructor), type_name(base, cls)

    for key, value in settings.items():
        if key not in keys:
            allowed = [*keys, *nonfinite.DEFAULTS]
            raise ConfigurationError(
                f"'{key}' (set to {checks.show(value)}) is not a key of '{name}'."
                f"{_hint(key, allowed)} Its keys are: {', '.join(allowed)}."
            )
    for key, (parameter, _) in keys.items():
        if key not in settings and parameter.default is parameter.empty:
            kind = ": a finite number greater than 0" if key in ("max_norm", "clip_value") else ""
            raise ConfigurationError(f"'{key}' is missing, but '{name}' requires it{kind}.")

    clipper = constructor(**{key: _argument(name, keys[key], v) for key, v in settings.items()})
    if not hasattr(clipper, "_policy"):
        raise ConfigurationError(f"{cls.__name__}.__init__ must call super().__init__(**kwargs).")
    if policy:
        current = {**nonfinite.DEFAULTS, **clipper._policy.changed_settings()}
        clipper._policy = nonfinite.NonFinitePolicy(**{**current, **policy})
    return clipper


def type_name(base: type, cls: type) -> str:
    for name, (registered, _) in Registrable._registry[base].items():
        if registered is cls:
            return name
    return f"{cls.__module__}.{cls.__qualname__}"


def settings_of(clipper: Any) -> Dict[str, Any]:
    """The constructor's arguments, as far as the clipper keeps them under their own names."""
    settings = {}
    for key in _keys(type(clipper), type(clipper)):
        value = getattr(clipper, key, getattr(clipper, f"_{key}", ...))
        if value is None or isinstance(value, (bool, int, float, str)):
            settings[key] = "inf" if value == math.inf else value
    return settings


def _resolve(base: Any, requested: type, name: Any) -> Tuple[type, Any]:
    known = base.list_available()
    if name is None and requested is not base:
        return requested, requested
    if name is None:
        raise ConfigurationError(f"'type' is missing, but must be one of: {', '.join(known)}.")
    if not isinstance(name, str) or (name not in known and "." not in name):
        raise ConfigurationError(
            f"'type' is {checks.show(name)}, but must be one of: {', '.join(known)}."
            f"{_hint(str(name), known)} A rule of your own needs --include-package."
        )
    cls, constructor = base.resolve_class_name(name)
    if not (inspect.isclass(cls) and issubclass(cls, requested)):
        checks.refuse("type", name, f"the name of a {requested.__name__}")
    return cls, getattr(cls, constructor) if constructor else cls


def _keys(cls: type, constructor: Any) -> Dict[str, _Key]:
    """The constructor's arguments, and those that its `**kwargs` hands to the base classes."""
    functions = [vars(owner)["__init__"] for owner in cls.__mro__[:-1] if "__init__" in vars(owner)]
    if constructor is not cls:
        functions.insert(0, constructor.__func__)
    keys: Dict[str, _Key] = {}
    for function in functions:
        ours = function.__module__.startswith("allennlp_clip.")
        parameters = list(inspect.signature(function).parameters.values())[1:]
        for parameter in parameters:
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not variadic and parameter.name not in nonfinite.DEFAULTS:
                keys.setdefault(parameter.name, _Key(parameter, ours))
        if ours or not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break  # Our own **kwargs carry only the non-finite policy.
    return keys


def _argument(owner: str, key: _Key, value: Any) -> Any:
    name, annotation, default = key.parameter.name, key.parameter.annotation, key.parameter.default
    if key.ours or value is None:
        return value
    try:
        popped = Params({name: value}).pop(name)
        return construct_arg(owner, name, popped, annotation, default)
    except TypeError:
        checks.refuse(name, value, f"of type {getattr(annotation, '__name__', annotation)}")


def _hint(word: str, options: List[str]) -> str:
    close = difflib.get_close_matches(word.lower(), options, n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
