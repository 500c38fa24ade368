"""Is the report right on a console log, and does its advice work? `python -m study.verdicts`."""

from pathlib import Path
from typing import Any, List, NamedTuple, TextIO

import torch

import allennlp_clip
from study import problems, training
from study.command import Command
from study.plan import Workload
from study.rates_plan import untrained
from study.report import markdown

_SEED = 22
_MULTIPLES = 1e-4, 0.5, 1, 2, 30, 300, 3000
_EVERY = 3  # Steps, of which a line of the log has the mean loss.
_HEALTHY, _FAILED = 0.9, 0.25  # Shares of the best gain on the problem.

RECIPES = [
    Workload("", problem, optimizer, rate, warmup, decay=warmup)
    for problem, optimizer, rate, warmup in [
        ("FineTune", "adam", 2e-4, False),
        ("Adapters", "adamw", 3e-3, True),
        ("SoftPrompt", "rmsprop", 0.005, False),
        ("Perceptron", "adamw", 0.005, True),
        ("CharacterLstm", "adam", 0.01, False),
        ("Denoiser", "adam", 0.005, False),
    ]
]


class Trial(NamedTuple):
    workload: Workload
    score: float
    word: str
    advice: Any


class Console:
    """Prints what a script would. Validation is done three times, or never."""

    def __init__(self, file: TextIO, validates: bool) -> None:
        self._file, self._validates = file, validates
        self._losses: List[float] = []

    def __call__(
        self, problem: problems.Problem, model: torch.nn.Module, step: int, loss: float, rate: float
    ) -> None:
        self._losses.append(loss)
        if step % _EVERY == 0:
            norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]
            shown = f"loss {sum(self._losses[-_EVERY:]) / _EVERY:.4f} | lr {rate:.2e}"
            print(f"iter {step} | {shown} | gnorm {torch.stack(norms).norm():.3g}", file=self._file)
        if self._validates and step % (problem.steps // 3) == 0:
            with torch.no_grad():
                score = problem.score(model.eval())
            model.train()
            figure = f"acc {score / 100:.4f}" if problem.unit == "points" else f"loss {-score:.4f}"
            print(f"iter {step} | val {figure}", file=self._file)


def trial(data: Path, workload: Workload, path: Path, validates: bool) -> Trial:
    with open(path, "w", encoding="utf-8") as file:
        score = training.score(data, workload, None, _SEED, watch=Console(file, validates))
    report = allennlp_clip.report(path)
    return Trial(workload, score, report.verdict["word"], report.recommendation)


def _rows(command: Command, pool: Any, recipe: Workload) -> List[List[str]]:
    rates = [float(f"{recipe.lr * multiple:.2g}") for multiple in _MULTIPLES]
    paths = [command.out / f"{recipe.problem}-{rate:g}.log" for rate in rates]
    start = pool.submit(training.score, command.data, untrained(recipe.problem), None, _SEED)
    running = [
        pool.submit(trial, command.data, recipe._replace(lr=rate), path, i % 2 == 0)
        for i, (rate, path) in enumerate(zip(rates, paths))
    ]
    trials, floor = [each.result() for each in running], start.result()
    gain = max(each.score for each in trials) - floor
    followed = [
        each.advice.block
        and pool.submit(
            training.score,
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
        advised = f"{(after.result() - floor) / gain:.0%}" if after else ""
        rate = f"{each.workload.lr:g}"
        rows.append([recipe.problem, rate, f"{max(0, share):.0%}", truth, each.word, advised])
    return rows


def main() -> None:
    command = Command("study.verdicts", "runs/verdicts")
    with command.pool() as pool:
        rows = [row for recipe in RECIPES for row in _rows(command, pool, recipe)]
    totals = [["Runs", "Count", "Called failed", "Called healthy"]]
    for truth in ("healthy", "failed"):
        words = [row[4] for row in rows if row[3] == truth]
        called = [word in ("diverged", "dead", "not learning", "rate too high") for word in words]
        totals.append([truth, str(len(words)), str(sum(called)), str(words.count("healthy"))])
    names = ["Problem", "Rate", "Gain", "Truth", "Verdict", "Gain under the advice"]
    command.publish(markdown([names, *rows]), markdown(totals))


if __name__ == "__main__":
    main()
