"""Turns the study of the learning rate into its tables and its figure."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Dict, List, Sequence, Tuple

import allennlp_clip
from study import rates_plan as plan
from study.plan import Block, Workload
from study.report import markdown
from study.results import Results
from study.training import problem_named

_HEALTHY, _FAILED = 0.9, 0.25  # Of the way from the untrained score to the tuned one.
_COLOURS = "#000000", "#56B4E9", "#009E73", "#E69F00", "#D55E00"


def curve(results: Results, problem: str, contender: str) -> List[float]:
    """The final loss or error at each rate. A run that ends worse than untrained counts as that."""
    (floor,) = results.scores(plan.untrained(problem), None)
    runs = (results.scores(*plan.swept(problem, contender, rate)) for rate in plan.SWEPT_RATES)
    top = 100 if _unit(problem) == "points" else 0
    return [top - mean(max(score, floor) for score in scores) for scores in runs]


def sensitivities(results: Results) -> str:
    """The mean over the rates of how far a run is behind the best (arXiv:2309.14322)."""
    rows = [["Sensitivity", *plan.CONTENDERS]]
    for problem in plan.SWEPT_PROBLEMS:
        curves = (curve(results, problem, name) for name in plan.CONTENDERS)
        cells = (f"{mean(each) - min(each):.3g}" for each in curves)
        rows.append([f"{problem} ({_unit(problem)})", *cells])
    return markdown(rows)


def targets(results: Results, best: Sequence[Workload]) -> str:
    rows = [["Optimizer", "Warm-up", "Decay", *(f"At {k}×" for k in plan.MULTIPLES), "Misses"]]
    kinds = groupby(best, lambda w: (w.optimizer, w.warmup, w.decay, w in plan.FINE_TUNES))
    for (optimizer, warmup, decay, is_pretrained), group in kinds:
        workloads, met, misses = list(group), Counter(), []
        for workload in workloads:
            for multiple in plan.MULTIPLES:
                high = workload._replace(lr=plan.times(workload, multiple))
                gap = mean(results.scores(workload, plan.NORM)) - mean(
                    results.scores(high, plan.AUTO)
                )
                is_met = gap <= plan.MARGINS[_unit(workload.problem)][multiple > 1]
                met[multiple] += is_met
                misses += [] if is_met else [f"{workload.problem} {multiple}×: {gap:.2g}"]
        counts = (f"{met[k]} of {len(workloads)}" for k in plan.MULTIPLES)
        name = optimizer + ", MiniLM" * is_pretrained
        rows.append(
            [name, *("yes" if x else "no" for x in (warmup, decay)), *counts, "; ".join(misses)]
        )
    return markdown(rows)


def verdicts(results: Results, logs: Dict[Path, Tuple[Workload, Block, int]]) -> str:
    scores = {
        folder: results.scores(workload._replace(seeds=(seed,)), block)[0]
        for folder, (workload, block, seed) in logs.items()
        if block is not None
    }
    counts: Counter = Counter()
    for folder, score in scores.items():
        problem = logs[folder][0].problem
        (floor,) = results.scores(plan.untrained(problem), None)
        tuned = max(each for other, each in scores.items() if logs[other][0].problem == problem)
        progress = (score - floor) / (tuned - floor)
        if _FAILED <= progress < _HEALTHY:
            continue
        label, report = (
            "healthy" if progress >= _HEALTHY else "failed",
            allennlp_clip.report(folder),
        )
        is_failed = report.outcome in ("diverged", "dead")
        codes = {finding["code"] for finding in report.findings}
        counts[label] += 1
        counts[label, "failed"] += is_failed
        counts[label, "either"] += is_failed or "not_learning" in codes
    keys = "failed", "either"
    header = [
        "Runs",
        "Count",
        "Called failed",
        "Or not learning",
    ]
    rows = [
        [k, str(counts[k]), *(str(counts[k, key]) for key in keys)] for k in ("healthy", "failed")
    ]
    return markdown([header, *rows])


def figure(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(9, 5), layout="constrained")
    for axes, problem in zip(drawing.subplots(2, 3, sharex=True).flat, plan.SWEPT_PROBLEMS):
        for name, colour in zip(plan.CONTENDERS, _COLOURS):
            style = {
                "lw": 2.4 if name == "`auto`" else 1.1,
                "marker": "o",
                "ms": 3,
                "color": colour,
            }
            axes.plot(
                plan.SWEPT_RATES, curve(results, problem, name), label=name.strip("`"), **style
            )
        label = "Error (%)" if _unit(problem) == "points" else "Loss (nats)"
        axes.set(xscale="log", ylabel=label, title=problem)
        axes.spines[["top", "right"]].set_visible(False)
    drawing.supxlabel("Peak learning rate of AdamW", fontsize=10)
    drawing.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    drawing.savefig(path, dpi=110)


def _unit(problem: str) -> str:
    return problem_named(problem).unit
