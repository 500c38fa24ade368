"""What importing the package changes in AllenNLP, besides registering the trainer."""

from allennlp.commands.subcommand import Subcommand
from allennlp_clip.frameworks.allennlp.commands import ClipReport, ClipRescue
from allennlp_clip.frameworks.allennlp.patches import compatibility, guards


def install() -> None:
    """Patches AllenNLP, and registers our subcommands."""
    compatibility.install()
    guards.install()
    Subcommand.register("clip-report")(ClipReport)
    Subcommand.register("clip-rescue")(ClipRescue)
