"""What importing the package changes in AllenNLP, besides registering the trainer."""

from allennlp.commands.subcommand import Subcommand

from allennlp_clip.training import guards, mends
from allennlp_clip.training.commands import ClipReport, ClipRescue


def install() -> None:
    mends.install()
    guards.install()
    Subcommand.register("clip-report")(ClipReport)
    Subcommand.register("clip-rescue")(ClipRescue)
