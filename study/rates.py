"""
What happens when the learning rate is wrong: `python -m study.rates <data>`.

It keeps every run's step log, and so also measures the report and the live guard on them.
"""

import hashlib
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Dict, Iterable, Iterator, List

from study import rates_report
from study.command import Command, Job
from study.plan import Workload
from study.rates_plan import (
    AUTO,
    CELLS,
    CONTENDERS,
    FINE_TUNES,
    MULTIPLES,
    NORM,
    SEARCHED_RATES,
    SEEDS,
    SWEPT_PROBLEMS,
    SWEPT_RATES,
    swept,
    times,
    untrained,
)
from study.results import Results


def log_folder(out: Path, job: Job) -> Path:
    workload, block, seed = job
    digest = hashlib.sha256(repr((workload[1:6], workload.decay, block)).encode()).hexdigest()[:8]
    return out / "logs" / f"{workload.problem}-{workload.optimizer}-{workload.lr:g}-{digest}-{seed}"


def first_jobs() -> Iterator[Job]:
    for problem in SWEPT_PROBLEMS:
        for name in CONTENDERS:
            yield from ((*swept(problem, name, rate), SEEDS[0]) for rate in SWEPT_RATES)
    for cell in CELLS:
        yield from ((cell._replace(lr=rate), NORM, SEEDS[0]) for rate in SEARCHED_RATES)
    for problem in {*SWEPT_PROBLEMS, *(each.problem for each in [*CELLS, *FINE_TUNES])}:
        yield untrained(problem), None, SEEDS[0]


def best_rates(results: Results) -> List[Workload]:
    """Each cell at its best rate under a norm limit of 1, which one seed picks."""

    def first_score(workload: Workload) -> float:
        return mean(results.scores(workload._replace(seeds=SEEDS[:1]), NORM))

    searched = ([cell._replace(lr=rate) for rate in SEARCHED_RATES] for cell in CELLS)
    return [*(max(each, key=first_score) for each in searched), *FINE_TUNES]


def second_jobs(best: Iterable[Workload]) -> Iterator[Job]:
    for workload in best:
        for seed in SEEDS:
            yield workload, NORM, seed
            yield from ((workload._replace(lr=times(workload, k)), AUTO, seed) for k in MULTIPLES)


def main() -> None:
    command = Command("study.rates", "runs/rates")
    results, folder_of = command.results, partial(log_folder, command.out)
    logs: Dict[Path, Job] = {}

    def run(jobs: Iterable[Job]) -> None:
        distinct = {folder_of(job): job for job in jobs}
        logs.update(distinct)
        command.run(distinct.values(), folder_of)

    run(first_jobs())
    best = best_rates(results)
    run(second_jobs(best))
    rates_report.figure(results, command.out / "rates.png")
    command.publish(
        rates_report.sensitivities(results),
        rates_report.targets(results, best),
        rates_report.verdicts(results, logs),
    )


if __name__ == "__main__":
    main()
