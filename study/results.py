"""Keeps each run's score on disk, so that the study can be stopped and resumed."""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Dict, List, NamedTuple, Optional

from allennlp_clip import __version__
from study import plan
from study.plan import Block, Workload


class Ending(NamedTuple):
    """How one run ended."""

    score: float
    """On validation. Higher is better."""
    was_lowered: bool = False
    """Whether its rate was lowered at any time."""
    advised_rate: Optional[float] = None
    """The rate that it said to ask for next time."""

    @classmethod
    def of(cls, score: float, warnings: List[str]) -> "Ending":
        """Reads the warnings of a run, as its user would."""
        text = "\n".join(warnings)
        advised = re.findall(r"ask for a learning rate of (\S+)\.", text)
        return cls(score, " is lowered to " in text, min(map(float, advised), default=None))


class Results:
    def __init__(self, path: Path, data: str) -> None:
        self._path, self._data = path, data
        self._endings: Dict[str, Ending] = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            try:
                record = json.loads(line)
                key = record.pop("key")
                self._endings[key] = Ending(**record)
            except ValueError:  # Torn by a kill.
                continue

    def has(self, workload: Workload, block: Block, seed: int) -> bool:
        return self._key(workload, block, seed) in self._endings

    def add(self, workload: Workload, block: Block, seed: int, ending: Ending) -> None:
        key = self._key(workload, block, seed)
        self._endings[key] = ending
        with open(self._path, "a") as file:
            file.write("\n" + json.dumps({"key": key, **ending._asdict()}))

    def endings(self, workload: Workload, block: Block) -> List[Ending]:
        return [self._endings[self._key(workload, block, seed)] for seed in workload.seeds]

    def scores(self, workload: Workload, block: Block) -> List[float]:
        return [ending.score for ending in self.endings(workload, block)]

    def sweep(self, workload: Workload) -> Dict[float, float]:
        """The mean score of each limit that has been run on every seed, lowest limit first."""
        limits = (workload.first_limit * 2.0**power for power in range(-40, 41))
        return {
            limit: mean(self.scores(workload, plan.fixed(limit)))
            for limit in limits
            if all(self.has(workload, plan.fixed(limit), seed) for seed in workload.seeds)
        }

    def best_limit(self, workload: Workload) -> float:
        """Picked on the seeds that it is reported on, which flatters it."""
        sweep = self.sweep(workload)
        return max(sweep, key=sweep.__getitem__)

    def next_limit(self, workload: Workload) -> Optional[float]:
        """The sweep grows until its best limit has a neighbour on each side."""
        sweep, best = self.sweep(workload), self.best_limit(workload)
        if len(set(sweep.values())) == 1 and len(sweep) > 8:  # No limit makes any difference.
            return None
        return next((limit for limit in (best / 2, best * 2) if limit not in sweep), None)

    def _key(self, workload: Workload, block: Block, seed: int) -> str:
        return json.dumps([__version__, self._data, workload[1:6], workload.decay, block, seed])
