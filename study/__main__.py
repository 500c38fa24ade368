import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import List, TextIO

from tqdm import tqdm

from study import corpus, plan, tagger
from study.results import Results
from study.tagger import Job


def run(pool: Executor, stage: str, jobs: List[Job], results: Results, record: TextIO) -> None:
    interval = 1 if sys.stderr.isatty() else 30
    bar = tqdm(pool.map(tagger.accuracy, jobs), stage, len(jobs), unit="run", mininterval=interval)
    for accuracy, (_, workload, block, seed) in zip(bar, jobs):
        results.add(workload, block, seed, accuracy)
        line = {"workload": workload.name, "block": block, "seed": seed, "accuracy": accuracy}
        print(json.dumps(line), file=record, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("study")
    parser.add_argument("data", type=Path, help="a folder of CoNLL-U files")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    try:
        description = corpus.load(args.data).description
    except corpus.CorpusError as error:
        sys.exit(str(error))
    print(description, flush=True)

    args.out.mkdir(parents=True, exist_ok=True)
    results, context = Results(), multiprocessing.get_context("spawn")
    workers = min(os.cpu_count() or 1, 8)  # Each takes about 1 GB.
    pool = ProcessPoolExecutor(workers, context, tagger.start_worker)
    with pool, open(args.out / "runs.jsonl", "w") as record:
        jobs = [
            Job(args.data, workload, block, seed)
            for workload in plan.CHOOSING_WORKLOADS
            for block in plan.choosing_blocks(workload)
            for seed in plan.CHOOSING_SEEDS
        ]
        run(pool, "1/2 Choosing", jobs, results, record)
        shortfalls = results.choosing_shortfalls()
        chosen = min(shortfalls, key=shortfalls.__getitem__)
        jobs = [
            Job(args.data, workload, block, seed)
            for workload in plan.WORKLOADS
            for block in plan.reporting_blocks(workload, chosen)
            for seed in plan.REPORTING_SEEDS
        ]
        run(pool, "2/2 Reporting", jobs, results, record)

    report = f"{description}\n\n{results.as_markdown(chosen)}\n"
    (args.out / "results.md").write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis, and each run's accuracy, is saved in {args.out}.")


if __name__ == "__main__":
    main()
