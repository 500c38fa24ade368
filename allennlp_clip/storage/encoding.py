"""
Saves a rule's `state` as one string of JSON.

A checkpoint then has the same keys whether the rule is fresh or used, which loaders that fill in
an existing dict rely on, and fits in any framework's checkpoint, also one that is itself JSON.
"""

import base64
import json
from array import array
from typing import Any

import numpy as np
import torch

from allennlp_clip.history import History

_TAG = "$"  # The key under which a JSON object says which other type it stands for.
_SIMPLE = (bool, int, float, str, type(None))


def dumps(value: Any, place: str) -> str:
    """Refuses, by its `place`, whatever would not come back as it is."""
    return json.dumps(_encoded(value, place), separators=(",", ":"))


def loads(text: str) -> Any:
    """Returns the value that `dumps` wrote."""
    return json.loads(text, object_hook=_decoded)


def _encoded(value: Any, place: str) -> Any:
    """Returns a value as JSON can hold it, with a tag on each type that JSON lacks."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SIMPLE:
        return value
    if type(value) is list:
        return [_encoded(item, place) for item in value]
    if type(value) is tuple:
        return {_TAG: "tuple", "items": _encoded(list(value), place)}
    if type(value) is dict:
        items = [[_encoded(k, place), _encoded(v, f"{place}[{k!r}]")] for k, v in value.items()]
        is_json = _TAG not in value and all(type(key) is str for key in value)
        return dict(items) if is_json else {_TAG: "dict", "items": items}
    if isinstance(value, History):
        data = _as_text(np.asarray(value.values))
        return {_TAG: "history", "size": value.size, "added": value.added, "data": data}
    if isinstance(value, torch.Tensor):
        return _encoded_tensor(value.detach())
    raise TypeError(
        f"{place} holds a {type(value).__name__}, which a checkpoint cannot restore. Use numbers, "
        "strings, tensors, lists, dicts and History."
    )


def _encoded_tensor(tensor: torch.Tensor) -> Any:
    # NumPy has no bfloat16, and float32 holds it exactly.
    numbers = (tensor.cpu().float() if tensor.dtype == torch.bfloat16 else tensor.cpu()).numpy()
    return {
        _TAG: "tensor",
        "dtype": str(tensor.dtype).partition(".")[2],
        "device": tensor.device.type,
        "shape": list(tensor.shape),
        "data": _as_text(numbers),
    }


def _decoded(found: Any) -> Any:
    """Turns a tagged JSON object back into the value that it stands for."""
    tag = found.get(_TAG)
    if tag is None:
        return found
    if tag in ("tuple", "dict"):
        return tuple(found["items"]) if tag == "tuple" else dict(found["items"])
    if tag == "history":
        values = array("d", _from_text(found["data"], "float64").tobytes())
        return History(found["size"], values, found["added"])
    name = found["dtype"]
    numbers = _from_text(found["data"], "float32" if name == "bfloat16" else name)
    tensor = torch.from_numpy(numbers).reshape(found["shape"]).to(getattr(torch, name))
    return tensor.cuda() if found["device"] == "cuda" and torch.cuda.is_available() else tensor


def _as_text(numbers: np.ndarray) -> str:
    return base64.b64encode(numbers.astype(numbers.dtype.newbyteorder("<")).tobytes()).decode()


def _from_text(text: str, dtype: str) -> np.ndarray:
    data = base64.b64decode(text, validate=True)
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).astype(dtype)
