"""`clip-report`, as a command of its own and for `allennlp clip-report`."""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, List, Tuple

from allennlp_clip.reporting import plot, sweep
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.run import Run
from allennlp_clip.reporting.search import find_sources
from allennlp_clip.reporting.sources import Source
from allennlp_clip.reporting.summary import summarise_all
from allennlp_clip.reporting.text import as_text, printable
from allennlp_clip.storage.log.files import ReportError
from allennlp_clip.storage.log.reader import NoStepsError

ABOUT = "Say whether each run has learnt or failed, and why, and what to do next."
REPORT_VERSION = 1

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main() -> None:
    """Runs `clip-report` on the command line's arguments."""
    parser = argparse.ArgumentParser("clip-report", description=ABOUT)
    add_arguments(parser)
    # argparse would take the -NAME of `--metric -NAME` for an option.
    words = re.sub("(?<=\0--metric)\0", "=", "\0".join(sys.argv)).split("\0")[1:]
    run(parser.parse_args(words))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run's folder or log, a folder of runs, or - for standard input",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="save a plot, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--metric",
        type=_signed,
        metavar="+NAME",
        help="the metric to judge by: +NAME if higher is better, and --metric=-NAME if lower is",
    )
    for role in Names._fields[1:]:
        parser.add_argument(f"--{role}", metavar="NAME", help=f"what the log calls the {role}")
    parser.add_argument("--json", action="store_true", help="print JSON and not text")
    parser.add_argument(
        "--watch", action="store_true", help="report again until every run has ended"
    )
    parser.add_argument(
        "--interval", type=_seconds, default=2.0, metavar="SECONDS", help="how often --watch looks"
    )


def run(args: argparse.Namespace) -> None:
    """Reports on the runs that can be read, and then fails if any could not."""
    problems: List[ReportError] = []
    try:
        readers = find_sources(args.runs, Names(*(getattr(args, key) for key in Names._fields)))
        if args.plot is not None:
            plot.check_target(args.plot)
        if args.watch:
            problems = _watch(readers, args)
        else:
            runs, problems = _read(readers)
            _report(runs, args)
    except ReportError as problem:
        problems.append(problem)
    except KeyboardInterrupt:
        return
    except BrokenPipeError:  # As under `| head`. Python would fail again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for failure in problems:
        print(f"clip-report: {printable(str(failure))}", file=sys.stderr)
    if problems:
        raise SystemExit(1)


def _read(readers: List[Source]) -> Tuple[List[Run], List[ReportError]]:
    runs, problems = [], []
    for reader in readers:
        try:
            runs += reader.read()
        except ReportError as problem:
            problems.append(problem)
    return runs, problems


def _watch(readers: List[Source], args: argparse.Namespace) -> List[ReportError]:
    """Reports again whenever a run has changed, until all have ended."""
    shown: Any = None
    while True:
        runs, problems = _read(readers)
        waiting = [str(problem) for problem in problems if isinstance(problem, NoStepsError)]
        progress = list(map(_progress, runs)), waiting
        if progress != shown:
            if sys.stdout.isatty() and not args.json:
                print(_CLEAR_SCREEN, end="")
            _report(runs, args)
            for reason in waiting:
                print(f"Waiting: {printable(reason)}", file=sys.stderr, flush=True)
            shown = progress
        if not waiting and all(run.finished or run.error for run in runs):
            return problems
        time.sleep(args.interval)


def _progress(run: Run) -> tuple:
    """Returns what changes when a run does."""
    return run.reading, run.last_step, run.rows.count, run.checkpoints, run.finished, run.error


def _report(runs: List[Run], args: argparse.Namespace) -> None:
    if not runs:
        return
    text = _laid_out(runs, args)
    try:
        print(text, flush=True)
    finally:  # The plot is wanted even if the text is not read to its end.
        if args.plot is not None:
            plot.save(runs, args.plot)
    if args.plot is not None and not args.json:
        print(f"\nSaved the plot to {args.plot}", flush=True)


def _laid_out(runs: List[Run], args: argparse.Namespace) -> str:
    summaries = summarise_all(runs)
    if args.json:
        report = {
            "format_version": REPORT_VERSION,
            "runs": summaries,
            "sweep": sweep.advise(summaries),
        }
        return json.dumps(report, indent=None if args.watch else 2, allow_nan=False)
    encoding = sys.stdout.encoding or "utf-8"
    return as_text(summaries).encode(encoding, "backslashreplace").decode(encoding)


def _signed(given: str) -> str:
    if len(given) < 2 or given[0] not in "+-":
        raise argparse.ArgumentTypeError(
            f"it is {given}, but must be a name after + if higher is better or - if lower is"
        )
    return given


def _seconds(given: str) -> float:
    if not 0 < float(given) < 1e6:
        raise argparse.ArgumentTypeError(f"it is {given}, but must be a number of seconds above 0")
    return float(given)
