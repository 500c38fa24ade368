"""Is the guard right, and harmless where it is not needed? `python -m study.guard <data>`."""

from statistics import mean
from typing import Callable, Dict, List, Sequence

from study import failed_runs, healthy_runs, trial
from study.command import Command
from study.rates_plan import SEEDS
from study.report import markdown
from study.trial import Ending

Endings = Dict[str, List[Ending]]
"""Of each seed, by `on_divergence`. A warning changes nothing, so it also stands for `'ignore'`."""


def endings(command: Command, scenarios: Sequence[Callable]) -> Dict[str, Endings]:
    with command.pool() as pool:
        running = {
            (each.__name__, action): [
                pool.submit(trial.run, each, command.data, action, seed, None)
                for seed in SEEDS[: 1 if "collapse" in each.__name__ else None]  # These are slow.
            ]
            for each in scenarios
            for action in ("warn", "rollback")
        }
    found: Dict[str, Endings] = {}
    for (name, action), jobs in running.items():
        found.setdefault(name, {})[action] = [job.result() for job in jobs]
    return found


def table(found: Dict[str, Endings]) -> str:
    rows = [["Run", "Warned", "Rolled back", "Stopped", "Untrained", "Alone", "With roll-backs"]]
    for name, own in found.items():
        alone, guarded = own["warn"], own["rollback"]
        counts = (
            sum(each.was_warned for each in alone),
            sum(each.rollbacks > 0 for each in guarded),
            sum(each.was_stopped for each in guarded),
        )
        scores = [each.untrained for each in alone], *([e.score for e in s] for s in own.values())
        cells = *(f"{n} of {len(alone)}" for n in counts), *(f"{mean(s):.4g}" for s in scores)
        rows.append([name.replace("_", " "), *cells])
    return markdown(rows)


def main() -> None:
    command = Command("study.guard", "runs/guard")
    halves = (
        half for runs in (healthy_runs, failed_runs) for half in (runs.CHOOSING, runs.HELD_OUT)
    )
    command.publish(*(table(endings(command, half)) for half in halves))


if __name__ == "__main__":
    main()
