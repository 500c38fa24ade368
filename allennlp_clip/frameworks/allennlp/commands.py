"""The `allennlp clip-report` and `allennlp clip-rescue` subcommands."""

import argparse
from pathlib import Path

from allennlp.commands.subcommand import Subcommand
from allennlp_clip.frameworks.allennlp import rescue
from allennlp_clip.reporting import command as report


class ClipReport(Subcommand):
    """`allennlp clip-report`."""

    def add_subparser(self, parser: argparse._SubParsersAction) -> argparse.ArgumentParser:
        """Declares the command's arguments."""
        command = parser.add_parser(self.name, description=report.ABOUT, help=report.ABOUT)
        report.add_arguments(command)
        command.set_defaults(func=report.run)
        return command


class ClipRescue(Subcommand):
    """`allennlp clip-rescue`."""

    def add_subparser(self, parser: argparse._SubParsersAction) -> argparse.ArgumentParser:
        """Declares the command's arguments."""
        about = "Continue a failed run in a new folder, from a checkpoint before the trouble."
        command = parser.add_parser(self.name, description=about, help=about)
        command.add_argument(
            "run", type=Path, metavar="RUN", help="the failed run, which is only read"
        )
        command.add_argument(
            "-s",
            "--serialization-dir",
            type=Path,
            required=True,
            metavar="NEW",
            help="the new folder",
        )
        command.add_argument(
            "--block",
            metavar="JSONNET",
            help="a block, or a file with one, in place of the one that the report recommends",
        )
        command.add_argument(
            "-o", "--overrides", default="", metavar="JSONNET", help="as in `allennlp train`"
        )
        command.add_argument(
            "--file-friendly-logging", action="store_true", help="as in `allennlp train`"
        )
        command.set_defaults(func=rescue.run)
        return command
