"""`auto` on recipes whose rate has been tuned: `python -m study.recipes <data>`."""

from statistics import mean
from typing import List

from study import recipe_table
from study.command import Command
from study.plan import Workload
from study.rates_plan import SEEDS

_RATES = [float(f"{digit}e{power}") for power in range(-6, 3) for digit in (1, 3)]


def _recipe(problem: str, optimizer: str, rate: float, schedule: str = "") -> Workload:
    """`rate` is where the search for the best one starts."""
    name = ", ".join(filter(None, [problem, optimizer, schedule]))
    warmup, decay = "warm-up" in schedule, "decay" in schedule
    return Workload(name, problem, optimizer, float(rate), warmup, seeds=SEEDS, decay=decay)


# All of these had a say in the design of `auto`.
RECIPES = [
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


def main() -> None:
    command = Command("study.recipes", "runs/recipes")
    recipes = tuned(command, RECIPES)
    recipe_table.run(command, recipes)
    command.publish(recipe_table.table(command.results, recipes))


if __name__ == "__main__":
    main()
