"""Is the report right on logs of several shapes, and does its advice work? `-m study.verdicts`."""

from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, Dict, List, NamedTuple

import torch

import allennlp_clip
from study import problems, training
from study.command import Command
from study.plan import Workload
from study.rates_plan import untrained
from study.report import markdown

_SEED = 24
_MULTIPLES = 1e-4, 0.5, 1, 2, 30, 300, 3000
_EVERY = 5  # Steps between the lines of a sparse log.
_HEALTHY, _FAILED = 0.9, 0.25  # Shares of the best gain on the problem.
_FAILURES = "diverged", "dead", "not learning"

_SHAPES = "every step", "every fifth step", "means of five steps"
_OURS = "our step log"
LOGS = [_OURS, *map("".join, product(_SHAPES, ("", ", with validation")))]

RECIPES = [
    Workload("", problem, optimizer, rate, warmup, decay=warmup)
    for problem, optimizer, rate, warmup in [
        ("Continuation", "adamw", 2e-3, False),
        ("Sentences", "adamw", 1e-4, True),
        ("NounCount", "adam", 3e-3, False),
        ("Transformer", "adamw", 0.01, True),
        ("ResNet", "momentum", 0.03, False),
        ("Field", "adam", 0.01, False),
    ]
]


class Trial(NamedTuple):
    workload: Workload
    score: float
    words: Dict[str, str]
    """The verdict on each log."""
    advice: Any


class Console:
    """Keeps the lines that scripts would print. Validation is done three times."""

    def __init__(self) -> None:
        self.lines: Dict[str, List[str]] = {name: [] for name in LOGS if name != _OURS}
        self._losses: List[float] = []

    def __call__(
        self, problem: problems.Problem, model: torch.nn.Module, step: int, loss: float, rate: float
    ) -> None:
        self._losses.append(loss)
        norm = torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
        are_due = True, step % _EVERY == 1, step % _EVERY == 0
        shown = loss, loss, mean(self._losses[-_EVERY:])
        for shape, is_due, value in zip(_SHAPES, are_due, shown):
            if is_due:
                self._print(
                    shape, f"iter {step} | loss {value:.4f} | lr {rate:.2e} | gnorm {norm:.3g}"
                )
        if step % (problem.steps // 3) == 0:
            with torch.no_grad():
                score = problem.score(model.eval())
            model.train()
            figure = f"acc {score / 100:.4f}" if problem.unit == "points" else f"loss {-score:.4f}"
            self._print("validation", f"iter {step} | val {figure}")

    def _print(self, part_of_name: str, line: str) -> None:
        for name, lines in self.lines.items():
            if part_of_name in name:
                lines.append(line)


def trial(data: Path, workload: Workload, folder: Path) -> Trial:
    console, paths = Console(), {_OURS: folder / "monitor"}
    with training.collected_warnings():
        score = training.score(data, workload, {"type": "monitor"}, _SEED, paths[_OURS], console)
    for name, lines in console.lines.items():
        paths[name] = folder / f"{name}.log"
        paths[name].write_text("\n".join(lines) + "\n", encoding="utf-8")
    reports = {name: allennlp_clip.report(path) for name, path in paths.items()}
    words = {name: each.verdict["word"] for name, each in reports.items()}
    return Trial(workload, score, words, reports["every step, with validation"].recommendation)


def _rows(command: Command, pool: Any, recipe: Workload) -> List[List[str]]:
    rates = [float(f"{recipe.lr * multiple:.2g}") for multiple in _MULTIPLES]
    start = pool.submit(training.score, command.data, untrained(recipe.problem), None, _SEED)
    running = [
        pool.submit(
            trial,
            command.data,
            recipe._replace(lr=rate),
            command.out / f"{recipe.problem}-{rate:g}",
        )
        for rate in rates
    ]
    trials, floor = [each.result() for each in running], start.result()
    gain = max(each.score for each in trials) - floor
    followed = [
        (each.advice.block or each.advice.learning_rate)
        and pool.submit(
            training.run,
            command.data,
            each.workload._replace(lr=each.advice.learning_rate or each.workload.lr),
            each.advice.block,
            _SEED,
        )
        for each in trials
    ]
    rows = []
    for each, after in zip(trials, followed):
        share = (each.score - floor) / gain
        truth = "healthy" if share >= _HEALTHY else "failed" if share < _FAILED else "between"
        advised = f"{(after.result().score - floor) / gain:.0%}" if after else ""
        figures = [recipe.problem, f"{each.workload.lr:g}", f"{max(0, share):.0%}", advised, truth]
        rows.append([*figures, *(each.words[name] for name in LOGS)])
    return rows


def main() -> None:
    command = Command("study.verdicts", "runs/verdicts")
    with command.pool() as pool:
        rows = [row for recipe in RECIPES for row in _rows(command, pool, recipe)]
    names = ["Problem", "Rate", "Gain", "Gain under the advice", "Truth", *LOGS]
    totals = [["Log", "Runs", "Count", "Called failed", "Cannot tell", "Called healthy"]]
    for log, truth in product(LOGS, ("healthy", "failed")):
        words = [row[names.index(log)] for row in rows if row[names.index("Truth")] == truth]
        counts = len(words), sum(map(words.count, _FAILURES)), words.count("cannot tell")
        totals.append([log, truth, *map(str, (*counts, words.count("healthy")))])
    command.publish(markdown([names, *rows]), markdown(totals))


if __name__ == "__main__":
    main()
