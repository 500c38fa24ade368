"""Lets `--recover` take a config that differs from the run's own in its block alone."""

from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator

from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.training import util
from allennlp_clip.storage.log.files import read_json

_BLOCK = "gradient_clipper"


@contextmanager
def accepting_another_block(folder: Any) -> Iterator[None]:
    """
    Lets a run be recovered under another block.

    AllenNLP compares the configs, and then writes the new one over the old. It is shown the old
    block for the comparison, so no file is changed beforehand, and a kill leaves nothing to undo.
    """
    path = Path(folder, "config.json")
    saved = read_json(path)
    stock = util.create_serialization_dir
    if not isinstance(saved, dict) or not isinstance(saved.get("trainer"), dict):
        yield
        return
    before = path.read_bytes()
    util.create_serialization_dir = _comparing_with(saved["trainer"], stock)
    try:
        yield
    except ConfigurationError:  # The new block was refused, so it is not the run's.
        with suppress(OSError):
            if path.read_bytes() != before:
                path.write_bytes(before)
        raise
    finally:
        util.create_serialization_dir = stock


def _comparing_with(saved_trainer: dict, stock: Callable) -> Callable:
    def create_serialization_dir(params: Params, *args: Any, **kwargs: Any) -> None:
        shown = params.duplicate()
        trainer = shown.get("trainer", Params({})).params
        trainer.pop(_BLOCK, None)
        if _BLOCK in saved_trainer:
            trainer[_BLOCK] = saved_trainer[_BLOCK]
        stock(shown, *args, **kwargs)

    return create_serialization_dir
