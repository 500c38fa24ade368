"""What differs between versions of torch and transformers. Only this module branches on them."""

import functools
import inspect
import logging
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, List

import numpy as np
import torch
import transformers
from allennlp.common import cached_transformers
from allennlp.common.checks import ConfigurationError
from allennlp.training.learning_rate_schedulers import ReduceOnPlateauLearningRateScheduler
from torch import Tensor

logger = logging.getLogger(__name__)

TORCH, _TRANSFORMERS = (
    tuple(int(part) for part in library.__version__.split(".")[:2])
    for library in (torch, transformers)
)


def install() -> None:
    _allow_numpy_scalars()
    if "verbose" not in inspect.signature(torch.optim.lr_scheduler.ReduceLROnPlateau).parameters:
        _mend_reduce_on_plateau()
    if _TRANSFORMERS >= (4, 45):
        _mend_tokenizers()


def foreach_norm(blocks: List[Tensor], order: float) -> List[Tensor]:
    """Each block's norm, on its device, in the widest type that this torch can batch."""
    first = blocks[0]
    if TORCH >= (2, 4) and first.device.type in ("cuda", "cpu"):
        return list(torch._foreach_norm(blocks, order, dtype=torch.float64))
    if first.element_size() >= 4 and hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(blocks, order))
    dtype = torch.promote_types(first.dtype, torch.float32)
    return [torch.linalg.vector_norm(block, order, dtype=dtype) for block in blocks]


def foreach_multiply_(blocks: List[Tensor], factor: Tensor) -> None:
    if TORCH >= (2, 1):
        torch._foreach_mul_(blocks, factor)
    else:
        torch._foreach_mul_(blocks, [factor] * len(blocks))


def foreach_clamp_(blocks: List[Tensor], limit: float) -> None:
    if TORCH >= (2, 0):
        torch._foreach_clamp_min_(blocks, -limit)
        torch._foreach_clamp_max_(blocks, limit)
    else:
        for block in blocks:
            block.clamp_(-limit, limit)


def require_cpu_amp() -> None:
    if TORCH < (2, 3):
        raise ConfigurationError(
            f"trainer.use_amp is true on the CPU, which needs torch 2.3 or later, and this is "
            f"torch {torch.__version__}. Train on a GPU, set use_amp to false, or install on "
            "Python 3.11 or later, which brings a newer torch."
        )


def cpu_scaler() -> Any:
    return torch.amp.GradScaler("cpu")


@contextmanager
def cpu_autocast(has_lstm: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", dtype=torch.float16))
        if has_lstm:  # oneDNN is handed unpacked LSTMs even where it has no fp16 kernel for them.
            stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
            torch._C._set_mkldnn_enabled(False)
        yield


def _allow_numpy_scalars() -> None:
    """Schedulers leave NumPy numbers in checkpoints, which `torch.load` refuses by default."""
    if TORCH < (2, 4):
        return
    rebuild = np.float64(0).__reduce__()[0]
    numbers = (np.bool_, np.int32, np.int64, np.float16, np.float32, np.float64)
    allowed: List[Any] = [rebuild, np.dtype, *{type(np.dtype(number)) for number in numbers}]
    if TORCH >= (2, 6):  # NumPy 2 moved the function, and a checkpoint may be from either.
        allowed += [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.add_safe_globals(allowed)


def _mend_reduce_on_plateau() -> None:
    """AllenNLP passes on a `verbose` argument that torch has dropped."""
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


def _mend_tokenizers() -> None:
    """AllenNLP passes `add_special_tokens`, which transformers once ignored and now rejects."""
    stock = cached_transformers.get_tokenizer

    @functools.wraps(stock)
    def get_tokenizer(model_name: str, **kwargs: Any) -> Any:
        kwargs.pop("add_special_tokens", None)
        return stock(model_name, **kwargs)

    cached_transformers.get_tokenizer = get_tokenizer
