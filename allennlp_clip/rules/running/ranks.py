"""Refuses a block where its ranks could not all act alike."""

from allennlp_clip.gradients.setup import ModelSetup
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.running import runner
from allennlp_clip.rules.running.saving import has_history


def check_peers(clipper: GradientClipper, setup: ModelSetup) -> None:
    if not setup.ranks.has_unknown_peers:
        return
    if clipper.run_settings.on_divergence == "rollback":
        raise ConfigurationError(
            "on_divergence is 'rollback', but there is no telling whether other ranks hold "
            "copies of these weights, and must go back too. Pass the DDP wrapper as the "
            "model, outside any join(), or process_group=allennlp_clip.Replicas(group)."
        )
    runner.warn_of_unknown_peers(clipper)


def check_replicas_stay_alike(clipper: GradientClipper, setup: ModelSetup) -> None:
    for rule in runner.every_rule(clipper) if setup.is_joining else ():
        if has_history(rule.state):
            raise ConfigurationError(
                f"'{rule.bookkeeping.type_name}' cannot run under DDP's join(): a rank that "
                "runs out of data would keep another history, and the replicas would drift "
                "apart. Give every rank as many batches, or use 'norm', 'value' or 'agc'."
            )
