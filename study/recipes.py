"""Does `auto` harm a healthy recipe, or save a ruinous one? `python -m study.recipes <data>`."""

from statistics import mean
from typing import Iterator, List, Optional

from study.command import Command, Job
from study.plan import Block, Workload
from study.rates_plan import AUTO, MULTIPLES, SEEDS, times, untrained
from study.report import markdown
from study.results import Results

_RATES = [float(f"{digit}e{power}") for power in range(-6, 3) for digit in (1, 3)]
_MAX_LOST = {1: 0.02, 10: 0.05, 100: 0.05}


def _recipe(problem: str, optimizer: str, rate: float, schedule: str = "") -> Workload:
    """`rate` is where the search for the best one starts."""
    name = ", ".join(filter(None, [problem, optimizer, schedule]))
    warmup, decay = "warm-up" in schedule, "decay" in schedule
    return Workload(name, problem, optimizer, float(rate), warmup, seeds=SEEDS, decay=decay)


# These had a say in the design of `auto`'s rate control.
CHOOSING = [
    _recipe("FarLine", "adam", 1),
    _recipe("Probe", "adam", 0.1),
    _recipe("SkipGram", "adam", 0.01),
    _recipe("Ranking", "adagrad", 0.1),
    _recipe("CharacterLstm", "rmsprop", 0.01, "decay"),
    _recipe("Adapters", "adamw", 0.003),
    _recipe("AllWeights", "adam", 3e-4),
    _recipe("Transformer", "lion", 0.003, "warm-up and decay"),
    _recipe("Perceptron", "muon", 0.01, "decay"),
    _recipe("Adding", "adam", 0.1, "decay"),
    _recipe("Window", "adagrad", 0.3),
    _recipe("Denoiser", "rmsprop", 0.003),
]

# These were first run with a block once that design was fixed.
HELD_OUT = [
    _recipe("Counts", "adagrad", 0.3),
    _recipe("SoftPrompt", "adam", 0.01),
    _recipe("Adapters", "lion", 0.003, "warm-up and decay"),
    _recipe("WordGru", "adam", 0.03),
    _recipe("RnnTagger", "adagrad", 0.03),
    _recipe("ZeroBranches", "lion", 0.01, "decay"),
    _recipe("Field", "adam", 0.1, "warm-up and decay"),
    _recipe("Mixture", "adam", 0.1),
    _recipe("Relations", "rmsprop", 0.1, "decay"),
    _recipe("Variational", "adamw", 0.01),
    _recipe("Convolutions", "rmsprop", 0.01, "warm-up"),
    _recipe("Transformer", "muon", 0.01),
]


def tuned(command: Command, recipes: List[Workload]) -> List[Workload]:
    """With no block, each rate moves to its better neighbour until neither is better."""

    def near(recipe: Workload) -> List[Workload]:
        i = _RATES.index(recipe.lr)
        return [recipe._replace(lr=rate) for rate in _RATES[max(0, i - 1) : i + 2]]

    while True:
        command.run((each, None, seed) for r in recipes for each in near(r) for seed in SEEDS)
        best = [max(near(r), key=lambda w: mean(command.results.scores(w, None))) for r in recipes]
        if best == recipes:
            return best
        recipes = best


def jobs(recipe: Workload) -> Iterator[Job]:
    yield untrained(recipe.problem), None, SEEDS[0]
    for multiple in MULTIPLES:
        high = recipe._replace(lr=times(recipe, multiple))
        yield from ((high, block, seed) for block in (None, AUTO) for seed in SEEDS)


def share_lost(results: Results, recipe: Workload, multiple: int, block: Block) -> float:
    """Of the tuned run's gain. A run that ends worse than untrained has lost all of it."""
    (floor,) = results.scores(untrained(recipe.problem), None)
    best = mean(results.scores(recipe, None))
    scores = results.scores(recipe._replace(lr=times(recipe, multiple)), block)
    return (best - mean(max(score, floor) for score in scores)) / (best - floor)


def table(results: Results, recipes: List[Workload]) -> str:
    columns = [(1, AUTO), *((k, block) for k in MULTIPLES[1:] for block in (None, AUTO))]
    rows = [["Recipe", "Rate", *(f"{k}×, {_name(block)}" for k, block in columns)]]
    met = [0] * len(columns)
    for recipe in recipes:
        lost = [share_lost(results, recipe, *column) for column in columns]
        met = [n + (each <= _MAX_LOST[k]) for n, each, (k, _) in zip(met, lost, columns)]
        rows.append([recipe.name, f"{recipe.lr:g}", *(f"{each:.1%}" for each in lost)])
    totals = ["Within 2% at 1×, or 5% above", "", *(f"{n} of {len(recipes)}" for n in met)]
    return markdown([*rows, totals])


def _name(block: Optional[dict]) -> str:
    return "`auto`" if block else "no block"


def main() -> None:
    command = Command("study.recipes", "runs/recipes")
    halves = [tuned(command, half) for half in (CHOOSING, HELD_OUT)]
    command.run(job for half in halves for recipe in half for job in jobs(recipe))
    command.publish(*(table(command.results, half) for half in halves))


if __name__ == "__main__":
    main()
