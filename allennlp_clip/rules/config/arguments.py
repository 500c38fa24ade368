"""Checks a value from a block against the annotation in a user's own constructor."""

import collections.abc
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Union, get_args, get_origin

from allennlp_clip import registry

_SEQUENCES = {list: list, collections.abc.Iterable: list, set: set}


def convert(
    name: str, value: Any, annotation: Any, extras: Dict[str, Any], as_rule: Callable
) -> Any:
    """Accepts what AllenNLP's `FromParams` accepts. Raises `TypeError` for anything else."""

    def inner(item: Any, kind: Any) -> Any:
        return convert(name, item, kind, extras, as_rule)

    origin = get_origin(annotation)
    kinds = get_args(annotation)
    if isinstance(value, registry.Params):
        value = value.params
    if hasattr(annotation, "from_config"):
        return as_rule(annotation, value)
    if annotation in (int, bool):
        return annotation(_expect(value, (int, bool)))
    if annotation is float:
        return _expect(value, (int, float))
    if annotation is str:
        return str(value) if isinstance(value, Path) else _expect(value, (str,))
    if annotation is type(None):
        return _expect(value, (type(None),))
    if origin is Union:
        for kind in kinds[:-1]:
            try:
                return inner(value, kind)
            except TypeError:
                continue
        return inner(value, kinds[-1])
    if origin in _SEQUENCES and len(kinds) == 1:
        items = _expect(value, (list, tuple, set))
        return _SEQUENCES[origin](inner(item, kinds[0]) for item in items)
    if origin is tuple and kinds:
        items = _expect(value, (list, tuple))
        item_kinds = [kinds[0]] * len(items) if kinds[-1] is ... else kinds
        return tuple(map(inner, items, item_kinds))
    if origin in (dict, collections.abc.Mapping) and len(kinds) == 2:
        if not isinstance(value, Mapping):
            raise TypeError
        return {key: inner(item, kinds[1]) for key, item in value.items()}
    return registry.construct(name, value, annotation, extras)


def _expect(value: Any, types: tuple) -> Any:
    if type(value) not in types:
        raise TypeError
    return value
