"""
Loads `allennlp_clip` whenever AllenNLP needs it. `allennlp_clip.pth` runs this at interpreter
start, so it imports only modules that are already loaded.

With ALLENNLP_CLIP_AUTOLOAD=0 it loads nothing, and only makes the stock trainer refuse a block.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _add_plugin(plugins: "Any") -> None:
    """It names one module, since AllenNLP would slowly walk all those of a package."""
    plugins.DEFAULT_PLUGINS = (*plugins.DEFAULT_PLUGINS, "allennlp_clip.frameworks.allennlp.plugin")


def _has_block(trainer: "Any") -> bool:
    keys = trainer if isinstance(trainer, dict) else getattr(trainer, "params", {})
    return any(key == "amp_dtype" or ("clip" in key and key != "grad_clipping") for key in keys)


def _load_on_block(module: "Any") -> None:
    """Covers scripts that build a trainer from a config, and never load plugins."""
    stock = module.Trainer.from_params.__func__

    def from_params(cls: "Any", params: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        if _has_block(params):
            __import__("allennlp_clip")
        return stock(cls, params, *args, **kwargs)

    module.Trainer.from_params = classmethod(from_params)


def _guard_commands(module: "Any") -> None:
    """Covers `train_model_from_file()` and its kin, also where they were imported by name."""
    for name in ("train_model", "find_learning_rate_model", "search_learning_rate"):
        if hasattr(module, name):
            setattr(module, name, _guarded(getattr(module, name)))


def _guarded(command: "Any") -> "Any":
    import functools

    @functools.wraps(command)
    def guarded(*args: "Any", **kwargs: "Any") -> "Any":
        settings = getattr(args[0] if args else kwargs.get("params"), "params", {})
        if "allennlp_clip" not in sys.modules and not _has_block(settings.get("trainer")):
            return command(*args, **kwargs)
        from allennlp_clip.frameworks.allennlp.patches import guards

        return guards.call(command, *args, **kwargs)

    guarded.is_guarded = True  # type: ignore[attr-defined]
    return guarded


def _refuse_a_block(module: "Any") -> None:
    """The stock trainer accepts any key, and would train without clipping."""
    import functools

    stock = module.GradientDescentTrainer.__init__

    @functools.wraps(stock)
    def __init__(self: "Any", *args: "Any", **kwargs: "Any") -> None:
        if kwargs.get("gradient_clipper") is not None:
            raise module.ConfigurationError(
                "'gradient_clipper' is set, but allennlp_clip is not loaded, so the trainer would "
                "ignore it. Pass --include-package allennlp_clip, or unset ALLENNLP_CLIP_AUTOLOAD."
            )
        stock(self, *args, **kwargs)

    module.GradientDescentTrainer.__init__ = __init__


_REFUSAL = {"allennlp.training.gradient_descent_trainer": _refuse_a_block}
_AUTOLOAD = {
    "allennlp.common.plugins": _add_plugin,
    "allennlp.training.trainer": _load_on_block,
    "allennlp.commands.train": _guard_commands,
    "allennlp.commands.find_learning_rate": _guard_commands,
}


class _Finder:
    """Lets the other finders locate those modules, and patches each once it has run."""

    def __init__(self, patches: "Any") -> None:
        self._patches = patches

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._patches:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec.loader, self._patches[name])  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any", patch: "Any") -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)


def install() -> None:
    is_off = os.environ.get("ALLENNLP_CLIP_AUTOLOAD", "").lower() in ("0", "false", "no", "off")
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(_REFUSAL if is_off else {**_REFUSAL, **_AUTOLOAD}))
