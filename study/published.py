"""`auto` on recipes as their authors published them: `python -m study.published <data>`."""

from typing import List

from study import recipe_table, scripts
from study.command import Command
from study.plan import Workload
from study.rates_plan import SEEDS


def _recipes(*kinds: type) -> List[Workload]:
    return [
        Workload(kind.__name__, kind.__name__, "own", kind.rate, seeds=SEEDS, decay=False)
        for kind in kinds
    ]


# These had a say in the design of `auto`.
CHOOSING = _recipes(
    *(scripts.GaussianProcess, scripts.Diffusion, scripts.WideDropout, scripts.SineToCosine),
    *(scripts.AdadeltaCnn, scripts.DeepSet, scripts.Spring),
)

# These had none.
HELD_OUT = _recipes(
    *(scripts.TanhAutoencoder, scripts.SmallCnn, scripts.RowLstm, scripts.Vae, scripts.TwoLayers),
    *(scripts.Quartic, scripts.Cubic, scripts.Oscillator, scripts.Siren, scripts.NoisySine),
    *(scripts.MixtureDensity, scripts.FlowMatching, scripts.RealNvp, scripts.WordMlp),
    *(scripts.WordTransformer, scripts.Sorting),
)


def main() -> None:
    command = Command("study.published", "runs/published")
    recipe_table.run(command, CHOOSING + HELD_OUT)
    command.publish(*(recipe_table.table(command.results, half) for half in (CHOOSING, HELD_OUT)))


if __name__ == "__main__":
    main()
