"""Turns accuracies into the study's tables."""

import json
from statistics import mean, stdev
from typing import Dict, List, Sequence, Tuple

from study import plan
from study.plan import Block, Workload

Key = Tuple[str, str, int]


class Results:
    def __init__(self) -> None:
        self._accuracies: Dict[Key, float] = {}

    def add(self, workload: Workload, block: Block, seed: int, accuracy: float) -> None:
        self._accuracies[workload.name, json.dumps(block), seed] = accuracy

    def scores(self, workload: Workload, block: Block, seeds: Sequence[int]) -> List[float]:
        return [self._accuracies[workload.name, json.dumps(block), seed] for seed in seeds]

    def best_fixed(self, workload: Workload, rule: str) -> Block:
        """Picked on the seeds that it is reported on, which flatters it."""
        return max(plan.sweep(rule, workload), key=lambda block: self._reported(workload, block))

    def worst_shortfall(self, block: Block) -> float:
        """How far `block` falls below the best tuned threshold, on its worst workload."""
        return max(
            max(self._reported(w, self.best_fixed(w, rule)) for rule in plan.SWEEPS)
            - self._reported(w, block)
            for w in plan.WORKLOADS
        )

    def choosing_shortfalls(self) -> Dict[str, float]:
        """
        Each candidate's worst shortfall on the choosing seeds. The bar is the best of the fixed
        thresholds and the candidates there, so no reporting seed has a say in the choice.
        """
        rows = {
            workload: {
                json.dumps(block): mean(self.scores(workload, block, plan.CHOOSING_SEEDS))
                for block in plan.choosing_blocks(workload)
            }
            for workload in plan.CHOOSING_WORKLOADS
        }
        return {
            name: max(max(row.values()) - row[json.dumps(block)] for row in rows.values())
            for name, block in plan.CANDIDATES.items()
        }

    def as_markdown(self, chosen: str) -> str:
        lines = _header("Candidate", "Worst shortfall on the choosing seeds")
        for name, shortfall in self.choosing_shortfalls().items():
            lines.append(_row(name + (" (chosen)" if name == chosen else ""), f"{shortfall:.1f}"))

        lines += ["", *_header("", *(w.name for w in plan.WORKLOADS), "Worst shortfall")]
        for rule, (key, _) in plan.SWEEPS.items():
            best = {w: self.best_fixed(w, rule) for w in plan.WORKLOADS}
            lines.append(
                _row(f"Best `{rule}`", *(self._cell(w, best[w]) for w in plan.WORKLOADS), "")
            )
            lines.append(
                _row(f"at `{key}`", *(f"{(best[w] or {})[key]:g}" for w in plan.WORKLOADS), "")
            )
        for name, block in {**plan.UNTUNED, f"**{chosen}**": plan.CANDIDATES[chosen]}.items():
            cells = (self._cell(workload, block) for workload in plan.WORKLOADS)
            lines.append(_row(name, *cells, f"{self.worst_shortfall(block):.1f}"))
        return "\n".join([*lines, "", f"gradient_clipper: {json.dumps(plan.CANDIDATES[chosen])}"])

    def _reported(self, workload: Workload, block: Block) -> float:
        return mean(self.scores(workload, block, plan.REPORTING_SEEDS))

    def _cell(self, workload: Workload, block: Block) -> str:
        scores = self.scores(workload, block, plan.REPORTING_SEEDS)
        return f"{mean(scores):.1f} ± {stdev(scores):.1f}"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def _header(*cells: str) -> List[str]:
    return [_row(*cells), "|" + "---|" * len(cells)]
