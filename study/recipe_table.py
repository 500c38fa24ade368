"""Runs recipes at 1, 10 and 100 times their rate, with `auto` and with no block, and tabulates."""

from statistics import mean, median_low
from typing import Iterator, List, Optional

from study.command import Command, Job
from study.plan import Block, Workload
from study.rates_plan import AUTO, MULTIPLES, times
from study.report import markdown
from study.results import Results

_MAX_LOST = {1: 0.02, 10: 0.05, 100: 0.05}
_CLEARLY_WORSE = 0.05


def run(command: Command, recipes: List[Workload]) -> None:
    """Runs the recipes, and then follows the advice of each that was lowered at 100 times."""
    command.run(job for recipe in recipes for job in _jobs(recipe))
    advised = filter(None, (_as_advised(command.results, recipe) for recipe in recipes))
    command.run((workload, None, seed) for workload in advised for seed in workload.seeds)


def table(results: Results, recipes: List[Workload]) -> str:
    """Has the share of each recipe's gain that is lost. A * marks a rate that was lowered."""
    columns = [(1, AUTO), *((k, block) for k in MULTIPLES[1:] for block in (None, AUTO))]
    names = [f"{k}×, {'`auto`' if block else 'no block'}" for k, block in columns]
    rows, met = [["Recipe", "Rate", *names, "Advised at 100×", "At that rate"]], [0] * len(columns)
    followed, worse = [], 0
    for recipe in recipes:
        lost = [_share_lost(results, recipe, _at(recipe, k), block) for k, block in columns]
        met = [n + (share <= _MAX_LOST[k]) for n, share, (k, _) in zip(met, lost, columns)]
        worse += sum(lost[i + 1] > lost[i] + _CLEARLY_WORSE for i in (1, 3))
        marks = [_mark(results, _at(recipe, k), block) for k, block in columns]
        cells = [f"{share:.1%}{mark}" for share, mark in zip(lost, marks)]
        advised = _as_advised(results, recipe)
        if advised is None:
            cells += ["", ""]
        else:
            followed.append(_share_lost(results, recipe, advised, None))
            cells += [f"{advised.lr:g}", f"{followed[-1]:.1%}"]
        rows.append([recipe.name, f"{recipe.lr:g}", *cells])
    good_advice = f"{sum(share <= _MAX_LOST[100] for share in followed)} of {len(followed)}"
    totals = [f"{count} of {len(recipes)}" for count in met]
    rows.append(["Within 2% at 1×, or else 5%", "", *totals, "", good_advice])
    return f"{markdown(rows)}\n\nRuns in which `auto` lost 5% more than no block: {worse}."


def _jobs(recipe: Workload) -> Iterator[Job]:
    yield _untrained(recipe), None, recipe.seeds[0]
    for multiple in MULTIPLES:
        for block in (None, AUTO):
            yield from ((_at(recipe, multiple), block, seed) for seed in recipe.seeds)


def _at(recipe: Workload, multiple: int) -> Workload:
    return recipe._replace(lr=times(recipe, multiple))


def _untrained(recipe: Workload) -> Workload:
    return Workload("", recipe.problem, "sgd", 0.0, seeds=recipe.seeds[:1])


def _as_advised(results: Results, recipe: Workload) -> Optional[Workload]:
    """Returns the recipe at the median of the rates that its seeds advised at 100 times."""
    rates = [ending.advised_rate for ending in results.endings(_at(recipe, 100), AUTO)]
    return recipe._replace(lr=median_low(filter(None, rates))) if any(rates) else None


def _share_lost(results: Results, recipe: Workload, variant: Workload, block: Block) -> float:
    """Of the recipe's own gain. A run that ends worse than untrained has lost all of it."""
    (floor,) = results.scores(_untrained(recipe), None)
    best = mean(results.scores(recipe, None))
    reached = mean(max(score, floor) for score in results.scores(variant, block))
    return (best - reached) / (best - floor)


def _mark(results: Results, workload: Workload, block: Block) -> str:
    return "*" if any(ending.was_lowered for ending in results.endings(workload, block)) else ""
