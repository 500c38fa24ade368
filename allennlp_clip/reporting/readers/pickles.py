"""Reads the plain values in a file that torch has saved, without torch and without running code."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any


class _Opaque:
    """Stands for any object, such as a tensor, whose class the file names."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, *_: Any) -> None:
        pass

    __setitem__ = append = extend = __call__ = __setstate__


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Opaque

    def persistent_load(self, pid: Any) -> None:
        return None


def read(path: Path) -> Any:
    """Returns what a file holds, with a stand-in for each object, or `None` if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as file:
                return _PlainUnpickler(file).load()
    except Exception:  # Each stage of unpickling has errors of its own.
        return None
