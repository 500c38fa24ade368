"""
Makes AllenNLP refuse a block that is wrong, or that would be ignored, before it reads any data
or touches a run's folder.
"""

import functools
import inspect
import tempfile
from typing import Any, Callable, Mapping

from allennlp.commands import find_learning_rate, train
from allennlp.common.from_params import infer_params
from allennlp.common.util import import_module_and_submodules
from allennlp.training import GradientDescentTrainer, Trainer
from allennlp_clip.frameworks.allennlp import config, run_folder
from allennlp_clip.frameworks.allennlp.patches import find_lr, recovery
from allennlp_clip.frameworks.allennlp.trainer import ClippingGradientDescentTrainer
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.config.blocks import MissingKeyError

# What FromParams offers a rule's constructor once there is a model.
_LATER = ("model", "data_loader", "validation_data_loader", "ddp_accelerator")


def install() -> None:
    """Wraps AllenNLP's commands in the checks, and makes the stock trainer refuse a block."""
    commands = [
        (train, "train_model"),
        (find_learning_rate, "find_learning_rate_model"),
        (find_learning_rate, "search_learning_rate"),
    ]
    for module, name in commands:
        if not getattr(getattr(module, name), "is_guarded", False):  # By the start-up hook.
            setattr(module, name, _guarded(getattr(module, name)))
    stock: Any = GradientDescentTrainer
    stock.__init__ = _refusing_block(stock.__init__)


def call(command: Callable, *args: Any, **kwargs: Any) -> Any:
    """Runs one of AllenNLP's commands with the guards around it."""
    if command.__name__ == "search_learning_rate":
        return find_lr.search_learning_rate(command, *args, **kwargs)
    given = inspect.signature(command).bind(*args, **kwargs).arguments
    settings = given["params"].as_dict(quiet=True)
    folder = given["serialization_dir"]
    for package in given.get("include_package") or []:
        import_module_and_submodules(package)
    has_block = check_config(settings)
    if command.__name__ == "find_learning_rate_model" and _is_our_trainer(settings.get("trainer")):
        given["params"]["trainer"].params.pop("type", None)  # It takes only the default's name.
    with run_folder.protected(folder, has_block and bool(given.get("force"))):
        if not given.get("recover"):
            return command(*args, **kwargs)
        with recovery.accepting_another_block(folder):
            return command(*args, **kwargs)


def check_config(settings: Mapping[str, Any]) -> bool:
    """Checks what can be checked without a model. Returns whether our trainer gets a block."""
    trainer = settings.get("trainer")
    if not isinstance(trainer, Mapping):
        return False
    name = trainer.get("type", Trainer.default_implementation)
    if name not in Trainer.list_available() and "." not in str(name):
        return False  # AllenNLP reports that name.
    cls, constructor = Trainer.resolve_class_name(name)
    known = {*infer_params(cls), *infer_params(cls, getattr(cls, constructor or "__init__"))}
    block = trainer.get("gradient_clipper")
    ours = issubclass(cls, ClippingGradientDescentTrainer)
    if block is not None and not ours and "gradient_clipper" not in known:
        raise config.refuse_trainer(f"'{name}'")
    known.add("gradient_clipper")
    config.refuse_near_misses({key: value for key, value in trainer.items() if key not in known})
    if ours:
        config.check_amp_dtype(trainer.get("amp_dtype"), trainer.get("use_amp"), block is not None)
    if block is None or not ours:
        return False
    config.check_engine(settings.get("distributed"))
    with tempfile.TemporaryDirectory() as scratch:  # A rule may write to its folder at once.
        try:
            clipper = GradientClipper.from_config(block, serialization_dir=scratch, local_rank=0)
        except MissingKeyError as error:
            if error.key not in _LATER:
                raise
        else:
            config.check_beside_clipper(clipper, trainer)
    return True


def _is_our_trainer(trainer: Any) -> bool:
    name = str(trainer.get("type")) if isinstance(trainer, Mapping) else ""
    is_known = name in Trainer.list_available() or "." in name
    return is_known and Trainer.resolve_class_name(name)[0] is ClippingGradientDescentTrainer


def _guarded(command: Callable) -> Callable:
    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return call(command, *args, **kwargs)

    return guarded


def _refusing_block(stock: Callable) -> Callable:
    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("gradient_clipper") is not None:
            raise config.refuse_trainer(type(self).__name__)
        stock(self, *args, **kwargs)

    return __init__
