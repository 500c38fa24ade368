"""
Makes AllenNLP refuse a block that is wrong, or that would be ignored, before it reads any data
or touches a run's folder.
"""

import functools
import inspect
from typing import Any, Callable, Mapping

from allennlp.commands import find_learning_rate, train
from allennlp.common.from_params import infer_params
from allennlp.common.util import import_module_and_submodules
from allennlp.training import GradientDescentTrainer, Trainer

from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.trainer import ClippingGradientDescentTrainer
from allennlp_clip.training import config, run_folder


def install() -> None:
    train.train_model = _checked(train.train_model)
    find_learning_rate.find_learning_rate_model = _checked(
        find_learning_rate.find_learning_rate_model
    )
    stock: Any = GradientDescentTrainer
    stock.__init__ = _refusing_block(stock.__init__)


def _checked(command: Callable) -> Callable:
    @functools.wraps(command)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(command).bind(*args, **kwargs).arguments
        settings = given["params"].as_dict(quiet=True)
        for package in given.get("include_package") or []:
            import_module_and_submodules(package)
        if not _preflight(settings.get("trainer")):
            return command(*args, **kwargs)
        config.check_engine(settings.get("distributed"))
        folder, force, recover = (
            given["serialization_dir"],
            given.get("force"),
            given.get("recover"),
        )
        with run_folder.protected(folder, settings, bool(force), bool(recover)):
            return command(*args, **kwargs)

    return checked


def _preflight(settings: Any) -> bool:
    """Checks what can be checked without a model. Returns whether our trainer gets a block."""
    if not isinstance(settings, Mapping):
        return False
    name = settings.get("type", Trainer.default_implementation)
    if name not in Trainer.list_available():
        return False  # AllenNLP resolves that name, or reports it.
    cls, constructor = Trainer.resolve_class_name(name)
    known = {*infer_params(cls), *infer_params(cls, getattr(cls, constructor or "__init__"))}
    block = settings.get("gradient_clipper")
    ours = issubclass(cls, ClippingGradientDescentTrainer)
    if block is not None and not ours and "gradient_clipper" not in known:
        raise config.refuse_trainer(f"'{name}'")
    known.add("gradient_clipper")
    config.refuse_near_misses({key: value for key, value in settings.items() if key not in known})
    if block is None or not ours:
        return False
    config.check_beside_clipper(GradientClipper.from_params(block), settings)
    return True


def _refusing_block(stock: Callable) -> Callable:
    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("gradient_clipper") is not None:
            raise config.refuse_trainer(type(self).__name__)
        stock(self, *args, **kwargs)

    return __init__
