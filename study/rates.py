"""
What happens when the learning rate is wrong: `python -m study.rates <data>`.

It keeps every run's step log, and so also measures the report and the live guard on them.
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import mean
from typing import Dict, Iterable, Iterator, List, Tuple

from study import corpus, rates_report, training
from study.plan import Block, Workload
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

Job = Tuple[Workload, Block, int]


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
    parser = argparse.ArgumentParser("study.rates")
    parser.add_argument("data", type=Path, help="a folder of CoNLL-U files")
    parser.add_argument("--out", type=Path, default=Path("runs/rates"))
    args = parser.parse_args()
    try:
        description = corpus.load(args.data).description
    except corpus.CorpusError as error:
        sys.exit(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    results = Results(args.out / "runs.jsonl", description)
    logs: Dict[Path, Job] = {}

    def run(jobs: Iterable[Job]) -> None:
        own = {log_folder(args.out, job): job for job in jobs}
        logs.update(own)
        workers = min(os.cpu_count() or 1, 8)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            running = {
                pool.submit(training.score, args.data, *job, folder): job
                for folder, job in own.items()
                if not results.has(*job)
            }
            for count, done in enumerate(as_completed(running), 1):
                results.add(*running[done], done.result())
                if count % 50 == 0:
                    print(f"{count} of {len(running)} runs", flush=True)

    run(first_jobs())
    best = best_rates(results)
    run(second_jobs(best))
    parts = [
        rates_report.sensitivities(results),
        rates_report.targets(results, best),
        rates_report.verdicts(results, logs),
    ]
    text = "\n\n".join([description, *parts]) + "\n"
    (args.out / "results.md").write_text(text, encoding="utf-8")
    rates_report.figure(results, args.out / "rates.png")
    print(text)


if __name__ == "__main__":
    main()
