import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import List, Tuple

from study import corpus, plan, report, training
from study.plan import Block, Workload
from study.results import Results


def run(pool: Executor, data: Path, rows: List[Tuple[Workload, Block]], results: Results) -> None:
    jobs = [
        (w, block, seed) for w, block in rows for seed in w.seeds if not results.has(w, block, seed)
    ]
    running = {pool.submit(training.score, data, *job): job for job in jobs}
    for count, done in enumerate(as_completed(running), 1):
        results.add(*running[done], done.result())
        if count % 20 == 0 or count == len(jobs):
            print(f"{count} of {len(jobs)} runs", flush=True)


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
    results, start = Results(args.out / "runs.jsonl", description), time.time()
    workers = min(os.cpu_count() or 1, 8)  # Each takes about 1 GB.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        rows = [(w, block) for w in plan.WORKLOADS for block in plan.UNTUNED.values()]
        rows += [(w, plan.fixed(w.first_limit * k)) for w in plan.WORKLOADS for k in (0.5, 1, 2)]
        while rows:
            run(pool, args.data, rows, results)
            limits = [(w, results.next_limit(w)) for w in plan.WORKLOADS]
            rows = [(w, plan.fixed(limit)) for w, limit in limits if limit is not None]

    text = f"{description}\n\n{report.table(results)}\n"
    (args.out / "results.md").write_text(text, encoding="utf-8")
    report.figure(results, args.out / "study.png")
    print(
        f"\n{text}\nThat took {(time.time() - start) / 60:.0f} minutes. It is saved in {args.out}."
    )


if __name__ == "__main__":
    main()
