"""The one parser of blocks: builds a clipper from one, and writes a clipper back as one."""

import difflib
import inspect
import math
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from allennlp_clip import checks
from allennlp_clip.callbacks.base import Callback
from allennlp_clip.registry import ConfigurationError, Params
from allennlp_clip.rules.config import arguments, run_settings

MAX_DEPTH = 8

# What FromParams offers any constructor that asks, such as `serialization_dir`. Inner blocks are
# built from inside their combinator's constructor, and are offered the same.
_extras: ContextVar[Optional[Dict[str, Any]]] = ContextVar("extras", default=None)


class MissingKeyError(ConfigurationError):
    """Raised for a block that lacks a required key, which `key` names."""

    key = ""


class _Key(NamedTuple):
    parameter: inspect.Parameter
    is_built_in: bool
    """The built-in constructors check raw values, and say more than a type check could."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says where in the config a `ConfigurationError` arose."""
    try:
        yield
    except ConfigurationError as error:
        error.message = f"{place}: {error.message}"
        error.args = (error.message,)
        raise


def as_settings(block: Any) -> Dict[str, Any]:
    """Returns a block as a new dict. A bare string is its `type`."""
    if isinstance(block, Params):
        block = block.params
    if isinstance(block, str):
        return {"type": block}
    if not isinstance(block, Mapping):
        raise ConfigurationError(
            f"the block is {checks.show(block)}, but must be an object such as "
            "{type: 'auto'} or {type: 'norm', max_norm: 1}."
        )
    return dict(block)


def parse(base: Any, requested: type, block: Any, extras: Dict[str, Any]) -> Any:
    """
    Builds the outermost block, offering `extras` to any constructor that asks for them.

    `requested` is the class that was asked for a clipper, which may stand in for `type`.
    """
    token = _extras.set({**(_extras.get() or {}), **extras})
    try:
        with located("gradient_clipper"):
            try:
                return build(base, requested, block)
            except RecursionError:
                raise ConfigurationError(
                    f"the blocks are nested far deeper than the {MAX_DEPTH} levels allowed."
                ) from None
    finally:
        _extras.reset(token)


def build(base: Any, requested: type, block: Any) -> Any:
    """Builds a rule of the class `requested`, whose registry is that of `base`."""
    settings = as_settings(block)
    outermost = {key: settings.pop(key) for key in run_settings.KEYS if key in settings}
    clipper = _construct(base, requested, settings, run_settings.KEYS)
    if not hasattr(clipper, "run_settings"):
        name = type(clipper).__name__
        raise ConfigurationError(f"{name}.__init__ must call super().__init__(**kwargs).")
    if "callbacks" in outermost:
        outermost["callbacks"] = build_callbacks(outermost["callbacks"])
    clipper.run_settings = replace(clipper.run_settings, **outermost)
    return clipper


def build_callbacks(blocks: Any) -> Tuple[Callback, ...]:
    """Builds the value of `callbacks`, each of whose items is a block or else a `Callback`."""
    if not isinstance(blocks, (list, tuple)):
        checks.refuse("callbacks", blocks, "a list of blocks, such as [{type: 'my_callback'}]")
    callbacks = []
    for index, block in enumerate(blocks):
        if isinstance(block, Callback):
            callbacks.append(block)
            continue
        with located(f"callbacks[{index}]"):
            callbacks.append(_construct(Callback, Callback, as_settings(block), ()))
            callbacks[-1].config_block = as_settings(block)
    return tuple(callbacks)


def block_of(callback: Callback) -> Dict[str, Any]:
    """Returns the block that builds a callback."""
    if callback.config_block is not None:
        return callback.config_block
    return {"type": type_name(Callback, type(callback)), **settings_of(callback)}


def _construct(
    base: Any, requested: type, settings: Dict[str, Any], other_keys: Sequence[str]
) -> Any:
    """Calls the constructor that `type` names. The caller sets any `other_keys` itself."""
    extras = _extras.get() or {}
    cls, constructor = _resolve(base, requested, settings.pop("type", None))
    keys = _keys(cls, constructor)
    name = type_name(base, cls)
    for key, value in settings.items():
        if key not in keys:
            allowed = [*keys, *other_keys]
            raise ConfigurationError(
                f"'{key}' (set to {checks.show(value)}) is not a key of '{name}'."
                f"{_hint(key, allowed)} Its keys are: {', '.join(allowed) or 'none'}."
            )
    given = {key: extras[key] for key in keys if key in extras}
    for key, (parameter, _) in keys.items():
        if key not in settings and key not in given and parameter.default is parameter.empty:
            kind = ": a finite number greater than 0" if key in ("max_norm", "clip_value") else ""
            error = MissingKeyError(f"'{key}' is missing, but '{name}' requires it{kind}.")
            error.key = key
            raise error

    given.update({key: _argument(base, keys[key], v, extras) for key, v in settings.items()})
    return constructor(**given)


def type_name(base: Any, cls: type) -> str:
    """Returns the name that a class is registered under, or else its import path."""
    for name in base.list_available():
        if base.resolve_class_name(name)[0] is cls:
            return name
    return f"{cls.__module__}.{cls.__qualname__}"


def settings_of(clipper: Any) -> Dict[str, Any]:
    """
    Returns the constructor's arguments, as far as the clipper keeps them under their own names.
    """
    settings = {}
    for key in _keys(type(clipper), type(clipper)):
        value = getattr(clipper, key, getattr(clipper, f"_{key}", ...))
        if value is None or isinstance(value, (bool, int, float, str)):
            settings[key] = "inf" if value == math.inf else value
    return settings


def _resolve(base: Any, requested: type, name: Any) -> Tuple[type, Any]:
    """Returns the class that a block's `type` names, and its constructor."""
    known = base.list_available()
    if name is None and requested is not base:
        return requested, requested
    kind = "callback" if base is Callback else "rule"
    choices = f"one of: {', '.join(known)}" if known else "a registered name, and none is yet"
    if name is None:
        raise ConfigurationError(f"'type' is missing, but must be {choices}.")
    if not isinstance(name, str) or (name not in known and "." not in name):
        raise ConfigurationError(
            f"'type' is {checks.show(name)}, but must be {choices}."
            f"{_hint(str(name), known)} A {kind} of your own "
            "must be imported first, which in AllenNLP is --include-package."
        )
    try:
        cls, constructor = base.resolve_class_name(name)
    except (ConfigurationError, ValueError, TypeError):
        checks.refuse(
            "type", name, "a registered name, or the path of a class that can be imported"
        )
    if not (inspect.isclass(cls) and issubclass(cls, requested)):
        checks.refuse("type", name, f"the name of a {requested.__name__}")
    return cls, getattr(cls, constructor) if constructor else cls


def _keys(cls: type, constructor: Any) -> Dict[str, _Key]:
    """
    Returns the constructor's arguments, and those that its `**kwargs` hands to the base classes.
    """
    functions = [vars(owner)["__init__"] for owner in cls.__mro__[:-1] if "__init__" in vars(owner)]
    if constructor is not cls:
        functions.insert(0, constructor.__func__)
    keys: Dict[str, _Key] = {}
    for function in functions:
        is_built_in = function.__module__.startswith("allennlp_clip.")
        parameters = list(inspect.signature(function).parameters.values())[1:]
        for parameter in parameters:
            has_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if has_name and parameter.name not in run_settings.KEYS:
                keys.setdefault(parameter.name, _Key(parameter, is_built_in))
        if is_built_in or all(other.kind != other.VAR_KEYWORD for other in parameters):
            break  # A built-in's **kwargs carry only the run settings.
    return keys


def _argument(base: Any, key: _Key, value: Any, extras: Dict[str, Any]) -> Any:
    """Converts a block's value to the type that a user's constructor declares for it."""
    name, annotation = key.parameter.name, key.parameter.annotation
    if key.is_built_in or value is None:
        return value

    def as_rule(requested: type, block: Any) -> Any:
        with located(name):
            return block if isinstance(block, requested) else build(base, requested, block)

    try:
        return arguments.convert(name, value, annotation, extras, as_rule)
    except TypeError:
        wanted = annotation.__name__ if type(annotation) is type else str(annotation)
        checks.refuse(name, value, f"of type {wanted.replace('typing.', '')}")


def _hint(word: str, options: List[str]) -> str:
    close = difflib.get_close_matches(word.lower(), options, n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
