"""What the studies' commands share: their arguments, their cache and their workers."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Callable, Iterable, Optional, Tuple

from study import corpus, training
from study.plan import Block, Workload
from study.results import Ending, Results

Job = Tuple[Workload, Block, int]
"""The last is the seed."""


class Command:
    def __init__(self, name: str, out: str, train: Callable[..., Ending] = training.run) -> None:
        self._train = train
        parser = argparse.ArgumentParser(name)
        parser.add_argument("data", type=Path, help="a folder of CoNLL-U files")
        parser.add_argument("--out", type=Path, default=Path(out))
        args = parser.parse_args()
        self.data, self.out = args.data, args.out
        try:
            self._description = corpus.load(self.data).description
        except corpus.CorpusError as error:
            sys.exit(str(error))
        print(self._description, flush=True)
        self.out.mkdir(parents=True, exist_ok=True)
        self.results = Results(self.out / "runs.jsonl", self._description)
        self._workers = min(os.cpu_count() or 1, 8)  # Each takes about 1 GB.

    def pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"))

    def run(
        self, jobs: Iterable[Job], log_folder: Callable[[Job], Optional[Path]] = lambda job: None
    ) -> None:
        """Runs the jobs that have no result yet."""
        with self.pool() as pool:
            running = {
                pool.submit(self._train, self.data, *job, log_folder(job)): job
                for job in jobs
                if not self.results.has(*job)
            }
            for count, done in enumerate(as_completed(running), 1):
                self.results.add(*running[done], done.result())
                if count % 20 == 0 or count == len(running):
                    print(f"{count} of {len(running)} runs", flush=True)

    def publish(self, *tables: str) -> None:
        text = "\n\n".join([self._description, *tables]) + "\n"
        (self.out / "results.md").write_text(text, encoding="utf-8")
        print(f"\n{text}\nIt is saved in {self.out}.")
