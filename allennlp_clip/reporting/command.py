"""The `allennlp clip-report` subcommand."""

import argparse
import json
import sys
from pathlib import Path
from typing import List

from allennlp.commands.subcommand import Subcommand

from allennlp_clip.reporting import plot
from allennlp_clip.reporting.run import ReportError, Run, read_run
from allennlp_clip.reporting.summary import as_text, summarise

REPORT_VERSION = 1


@Subcommand.register("clip-report")
class ClipReport(Subcommand):
    def add_subparser(self, parser: argparse._SubParsersAction) -> argparse.ArgumentParser:
        description = "Show what gradient clipping did in one or more runs."
        command = parser.add_parser(self.name, description=description, help=description)
        command.add_argument(
            "runs", nargs="+", metavar="RUN", help="a serialization directory, or its step log"
        )
        command.add_argument(
            "--plot", type=Path, metavar="FILE", help="save a figure, as .png, .svg or .pdf"
        )
        command.add_argument("--json", action="store_true", help="print JSON and not text")
        command.set_defaults(func=_main)
        return command


def _main(args: argparse.Namespace) -> None:
    """Reports on the runs that can be read, and then fails if any could not."""
    problems: List[ReportError] = []
    try:
        if args.plot is not None:
            plot.check_target(args.plot)
        runs: List[Run] = []
        for name in args.runs:
            try:
                runs.append(read_run(name))
            except ReportError as problem:
                problems.append(problem)
        if runs:
            _report(runs, args)
    except ReportError as problem:
        problems.append(problem)
    for failure in problems:
        print(f"clip-report: {failure}", file=sys.stderr)
    if problems:
        raise SystemExit(1)


def _report(runs: List[Run], args: argparse.Namespace) -> None:
    summaries = [summarise(run) for run in runs]
    if args.json:
        report = {"format_version": REPORT_VERSION, "runs": summaries}
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(as_text(summaries).encode(encoding, "backslashreplace").decode(encoding))
    if args.plot is not None:
        plot.save(runs, args.plot)
        if not args.json:
            print(f"\nSaved the figure to {args.plot}")
