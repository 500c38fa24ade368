"""Turns the scores into the study's table and figure."""

from pathlib import Path
from statistics import mean, stdev
from typing import List

from study import plan
from study.plan import Block, Workload
from study.results import Results
from study.training import problem_named


def shortfall(results: Results, workload: Workload, block: Block) -> float:
    """How far `block` is behind the tuned threshold, in multiples of the margin."""
    tuned = mean(results.scores(workload, plan.fixed(results.best_limit(workload))))
    return (tuned - mean(results.scores(workload, block))) / plan.MARGINS[_unit(workload)]


def table(results: Results) -> str:
    lines = [
        _row("Workload", "Tuned `norm`", "at", *plan.UNTUNED),
        "|" + "---|" * (3 + len(plan.UNTUNED)),
    ]
    for workload in plan.WORKLOADS:
        best = results.best_limit(workload)
        name = workload.name + " †" * (workload in plan.HELD_OUT)
        cells = [
            _cell(results, workload, block) for block in (plan.fixed(best), *plan.UNTUNED.values())
        ]
        lines.append(_row(name, cells[0], f"{best:.3g}", *cells[1:]))
    level = (
        sum(shortfall(results, w, block) <= 1 for w in plan.WORKLOADS)
        for block in plan.UNTUNED.values()
    )
    lines.append(
        _row("Level with tuned", "", "", *(f"{n} of {len(plan.WORKLOADS)}" for n in level))
    )
    return "\n".join(lines)


def figure(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(9, 0.9 + 0.26 * len(plan.WORKLOADS)), layout="constrained")
    panels = drawing.subplots(1, len(plan.UNTUNED), sharex=True, sharey=True)
    names = [w.name + " †" * (w in plan.HELD_OUT) for w in plan.WORKLOADS]
    for axes, (label, block) in zip(panels, plan.UNTUNED.items()):
        gaps = [shortfall(results, workload, block) for workload in plan.WORKLOADS]
        axes.barh(names, gaps, color=["#0072B2" if gap <= 1 else "#D55E00" for gap in gaps])
        axes.axvline(1, color="0.3", lw=0.7, ls="--")
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xticks([0, 1, 10], ["0", "1", "10"])
        axes.set_title(label.strip("`"), fontsize=9)
        axes.tick_params(labelsize=8, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[0].invert_yaxis()
    drawing.supxlabel(
        "Shortfall against the best tuned threshold (1 = 2 points or 0.03 nats)", fontsize=9
    )
    drawing.savefig(path, dpi=130)


def _unit(workload: Workload) -> str:
    return problem_named(workload.problem).unit


def _cell(results: Results, workload: Workload, block: Block) -> str:
    scores: List[float] = results.scores(workload, block)
    if _unit(workload) == "nats":  # Shown as a loss, where lower is better.
        text = f"{-mean(scores):.3f} ± {stdev(scores):.3f}"
    else:
        text = f"{mean(scores):.1f} ± {stdev(scores):.1f}"
    return f"**{text}**" if shortfall(results, workload, block) > 1 else text


def _row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown(rows: List[List[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
