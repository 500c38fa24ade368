"""Fixes what breaks in AllenNLP on newer versions of torch and transformers, or in bfloat16."""

import functools
import inspect
import logging
import sys
from typing import Any, List

import numpy as np
import torch
import transformers

from allennlp.common import cached_transformers
from allennlp.nn import util
from allennlp.training import Checkpointer
from allennlp.training.learning_rate_schedulers import ReduceOnPlateauLearningRateScheduler
from allennlp_clip.gradients.tensors.compat import TORCH

logger = logging.getLogger(__name__)

_TRANSFORMERS = tuple(int(part) for part in transformers.__version__.split(".")[:2])


def install() -> None:
    """Applies the fixes that the installed versions need."""
    allow_numpy_scalars()
    _fix_checkpointer()
    _fix_tiny_value()
    if "verbose" not in inspect.signature(torch.optim.lr_scheduler.ReduceLROnPlateau).parameters:
        _fix_reduce_on_plateau()
    if _TRANSFORMERS >= (4, 45):
        _fix_tokenizers()


def _fix_tiny_value() -> None:
    """Gives AllenNLP a tiny value for bfloat16, which has the range of float32."""
    stock = util.tiny_value_of_dtype

    @functools.wraps(stock)
    def tiny_value_of_dtype(dtype: torch.dtype) -> float:
        return stock(torch.float32 if dtype == torch.bfloat16 else dtype)

    for module in list(sys.modules.values()):  # Several have imported it by name.
        if inspect.ismodule(module) and vars(module).get("tiny_value_of_dtype") is stock:
            vars(module)["tiny_value_of_dtype"] = tiny_value_of_dtype


def allow_numpy_scalars() -> None:
    """
    Lets `torch.load` read NumPy's numbers.

    Schedulers leave NumPy numbers in checkpoints, which `torch.load` refuses by default. Call this
    before each load: the allow-list is the whole process's, and other libraries take entries off.
    """
    if TORCH < (2, 4):
        return
    rebuild = np.float64(0).__reduce__()[0]
    numbers = (np.bool_, np.int32, np.int64, np.float16, np.float32, np.float64)
    allowed: List[Any] = [rebuild, np.dtype, *{type(np.dtype(number)) for number in numbers}]
    if TORCH >= (2, 6):  # NumPy 2 moved the function, and a checkpoint may be from either.
        allowed += [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.add_safe_globals(allowed)


def _fix_checkpointer() -> None:
    stock = Checkpointer.load_checkpoint

    @functools.wraps(stock)
    def load_checkpoint(self: Checkpointer) -> Any:
        allow_numpy_scalars()
        return stock(self)

    Checkpointer.load_checkpoint = load_checkpoint  # type: ignore[method-assign]


def _fix_reduce_on_plateau() -> None:
    """Keeps AllenNLP from passing on `verbose`, which torch has dropped."""
    scheduler = ReduceOnPlateauLearningRateScheduler
    signature = inspect.signature(scheduler.__init__)

    @functools.wraps(scheduler.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        settings = dict(bound.arguments)
        del settings["self"]
        if settings.pop("verbose"):
            logger.warning("reduce_on_plateau's 'verbose' has no effect on this version of torch.")
        super(scheduler, self).__init__(torch.optim.lr_scheduler.ReduceLROnPlateau(**settings))

    scheduler.__init__ = __init__  # type: ignore[method-assign]


def _fix_tokenizers() -> None:
    """Keeps AllenNLP from passing `add_special_tokens`, which transformers now rejects."""
    stock = cached_transformers.get_tokenizer

    @functools.wraps(stock)
    def get_tokenizer(model_name: str, **kwargs: Any) -> Any:
        kwargs.pop("add_special_tokens", None)
        return stock(model_name, **kwargs)

    cached_transformers.get_tokenizer = get_tokenizer
