"""Interleaved, paired timing. Every figure is a ratio of runs from the same round."""

import random
import statistics
import time
from typing import Callable, Dict, List, Optional

import torch


class Times:
    def __init__(self, rounds: List[Dict[str, float]]) -> None:
        self._rounds = rounds

    def ms(self, name: str) -> str:
        middle = statistics.median(times[name] for times in self._rounds)
        return f"{float(f'{middle * 1e3:.3g}'):g}"

    def ratio(self, name: str, *others: str) -> float:
        """The median over rounds of `name`'s time, divided by the sum of the others'."""
        return statistics.median(
            times[name] / sum(times[other] for other in others) for times in self._rounds
        )


def race(
    runners: Dict[str, Callable[[], object]],
    rounds: int,
    reset: Optional[Callable[[str], None]] = None,
    warmup: int = 2,
) -> Times:
    order, shuffler, results = list(runners), random.Random(0), []
    for _ in range(warmup + rounds):
        shuffler.shuffle(order)
        times = {}
        for name in order:
            if reset is not None:
                reset(name)
            _wait_for_gpu()
            start = time.perf_counter()
            runners[name]()
            _wait_for_gpu()
            times[name] = time.perf_counter() - start
        results.append(times)
    return Times(results[warmup:])


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n## {title}\n")
    row(*cells)
    print("|" + "---|" * len(cells))
