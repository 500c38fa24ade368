"""Takes each step's result to the step log, the examples file and a framework's loggers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp_clip.clipping.skips import SAT_OUT
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.health.verdict import healthy_norms
from allennlp_clip.loop.batches import Observed
from allennlp_clip.loop.binding import Binding
from allennlp_clip.results import ClipResult
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.runlog.lines import finite, loggable
from allennlp_clip.runlog.recorder import Recorder
from allennlp_clip.runlog.tally import Tally


@dataclass
class Entry:
    """A step that has been judged, and whose line waits for the step's end."""

    step: int
    result: ClipResult
    more: Dict[str, Any]
    is_spike: bool


class Journal:
    def __init__(self, parts_every: Optional[int]) -> None:
        self.recorder = Recorder(parts_every)
        self.waiting: Optional[Entry] = None
        self._interval = Tally()

    def healthy_norms(self, folder: Optional[Path], steps: int, binding: Binding) -> List[float]:
        run = self.recorder.readable_run(folder) if folder else None
        return max(binding.from_each_peer(healthy_norms(run, steps) if run else []), key=len)

    def add(
        self,
        clipper: GradientClipper,
        result: ClipResult,
        more: Dict[str, Any],
        observed: Observed,
        binding: Binding,
    ) -> None:
        ratio, is_spike = self.recorder.compare_with_usual(result)
        self.waiting = Entry(clipper.completed_steps, result, more, is_spike)
        is_noted, with_text = (
            is_spike and result.reason != SAT_OUT,
            clipper.run_settings.log_examples,
        )
        found = (
            binding.from_each_peer((peers.rank(), observed.examples(with_text))) if is_noted else []
        )
        place = observed.end_step(loggable(more.get("epoch", 0)))
        self.recorder.write_examples(
            {"step": self.waiting.step, "ratio": finite(ratio), **place}, found
        )

    def amend(self, result: ClipResult, **more: Any) -> None:
        assert self.waiting is not None
        self.waiting.result = result
        self.waiting.more.update(more)

    def write(self) -> None:
        entry, self.waiting = self.waiting, None
        if entry is not None:
            self._interval.add(entry.result)
            self.recorder.write(entry.step, entry.result, entry.is_spike, entry.more)

    def take_metrics(self) -> Dict[str, float]:
        interval, self._interval = self._interval, Tally()
        return {f"gradient_clipping/{key}": value for key, value in interval.metrics().items()}
