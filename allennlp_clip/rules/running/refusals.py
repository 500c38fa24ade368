"""Refuses the parts of a block that would have no effect, or a wrong one, where it is used."""

from typing import TYPE_CHECKING, NoReturn

from allennlp_clip.gradients.setup import ModelSetup
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import ClipResult
from allennlp_clip.rules.running.runner import every_rule
from allennlp_clip.rules.running.saving import has_history

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper


def refuse_rate_keys(clipper: "GradientClipper", caller: str) -> None:
    """Refuses the keys that act after the optimizer's step, which `caller` never reports."""
    keys = clipper.run_settings.rate_keys()
    keys += [key for rule in every_rule(clipper) for key in rule.rate_keys()]
    if keys:
        _refuse(f"'{keys[0]}'", caller)


def refuse_pipeline_keys(clipper: "GradientClipper", caller: str) -> None:
    """Refuses the keys that need a pipeline to follow the run."""
    keys = clipper.run_settings.pipeline_keys()
    if keys:
        _refuse(f"'{keys[0]}'", caller)


def refuse_lowered_rate(result: ClipResult, caller: str) -> None:
    """Refuses a rule's request for a lower rate, which `caller` cannot carry out."""
    if result.learning_rate_factor < 1:
        _refuse("A rule's learning_rate_factor", caller)


def check_peers(clipper: "GradientClipper", setup: ModelSetup) -> None:
    """Warns if other ranks may hold these weights unseen, and then refuses to roll back."""
    if not setup.ranks.has_unknown_peers:
        return
    if clipper.run_settings.on_divergence == "rollback":
        raise ConfigurationError(
            "on_divergence is 'rollback', but there is no telling whether other ranks hold "
            "copies of these weights, and must go back too. Pass the DDP wrapper as the "
            "model, outside any join(), or process_group=allennlp_clip.Replicas(group)."
        )
    clipper.runner.warn_of_unknown_peers()


def refuse_history_under_join(clipper: "GradientClipper") -> None:
    """Refuses any rule that has a history, which would differ between ranks under `join()`."""
    for rule in every_rule(clipper):
        if has_history(rule.state):
            raise ConfigurationError(
                f"'{rule.type_name}' cannot run under DDP's join(): a rank that "
                "runs out of data would keep another history, and the replicas would drift "
                "apart. Give every rank as many batches, or use 'norm', 'value' or 'agc'."
            )


def _refuse(feature: str, caller: str) -> NoReturn:
    raise ConfigurationError(
        f"{feature} cannot work under {caller}, which never says when a step has ended. "
        "Remove it, or use allennlp_clip.attach, or Pipeline's before_step and after_step."
    )
