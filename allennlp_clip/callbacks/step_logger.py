"""Logs every step, and the examples behind each spike."""

from typing import TYPE_CHECKING, Any, Dict, List, Optional

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.batches import Batches, Describe
from allennlp_clip.gradients.optim.rates import finds_its_own_rate
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.results import SKIPPED_BY_CALLBACK, StepRecord
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.running import resuming
from allennlp_clip.rules.running.runner import every_rule
from allennlp_clip.storage import schema
from allennlp_clip.storage.log.lines import finite, loggable
from allennlp_clip.storage.log.recorder import Recorder
from allennlp_clip.storage.log.replay import healthy_norms

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline


class StepLogger(Callback):
    """Runs on every rank, so that all agree on what is a spike. Only the first rank writes."""

    def __init__(self, pipeline: "Pipeline", describe_batch: Optional[Describe]) -> None:
        self._pipeline = pipeline
        self.recorder = Recorder(pipeline.clipper.run_settings.log_parts_every)
        self.batches = Batches(describe_batch)
        self.rules_without_history: List[GradientClipper] = []
        """The rules that have joined a resumed run, and will start from the norms in its log."""

    def on_start(self, pipeline: "Pipeline") -> None:
        self.batches.clear()
        if pipeline.ranks.has_unknown_peers and peers.rank() == 0 and pipeline.log_dir is not None:
            self.recorder.reserve(pipeline.log_dir)  # Every rank logs. The others use subfolders.

    def before_clipping(self, record: StepRecord) -> None:
        if self.recorder.is_open:
            return
        self.open()
        if self.recorder.is_open:
            self._describe_the_run(record)

    def before_optimizer_step(self, record: StepRecord) -> None:
        ratio, record.is_spike = self.recorder.compare_with_usual(record.result)
        loss = record.result.loss
        record.is_spike |= loss is not None and loss > record.highest_ordinary_loss
        examples = []
        if record.is_spike and record.result.reason != SKIPPED_BY_CALLBACK:
            own = self.batches.examples(with_text=self._pipeline.clipper.run_settings.log_examples)
            examples = self._pipeline.ranks.from_each((peers.rank(), own))
        place = self.batches.end_step(loggable(record.log.get("epoch", 0)))
        if examples:
            spike = {"step": record.step, "ratio": finite(ratio), **place}
            self.recorder.write_examples(spike, examples)

    def on_step_end(self, record: StepRecord) -> None:
        self.recorder.write(record)

    def state_dict(self) -> Dict[str, Any]:
        return schema.to_dict(self.recorder.save()._replace(place=self.batches.place))

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        saved = schema.from_dict(schema.LogState, state_dict)
        self.batches.place = saved.place
        self.recorder.start_again(saved)

    def open(self) -> None:
        """Opens the log. That waits for the first step, when all processes have started."""
        pipeline, recorder = self._pipeline, self.recorder
        steps = pipeline.clipper.completed_steps
        folder = pipeline.log_dir if pipeline.ranks.is_first else None
        if folder is not None and not recorder.is_open:
            pipeline.log_dir = folder = recorder.take_folder(folder, peers.rank())
        if self.rules_without_history:
            log = recorder.logged_steps(folder) if folder else None
            norms = max(pipeline.ranks.from_each(healthy_norms(log, steps) if log else []), key=len)
            resuming.start_from_norms(self.rules_without_history, norms)
            self.rules_without_history = []
        if folder is not None and not recorder.is_open:
            block = pipeline.clipper.to_config()
            block.pop("callbacks", None)  # Their keys may hold a secret.
            recorder.open(folder, steps, block)

    def close(self, error: Optional[BaseException], summary: Optional[dict]) -> None:
        """Writes how the run ended, and closes the log. Another step would open it again."""
        if self._pipeline.log_dir is not None and self._pipeline.ranks.is_first:
            self.recorder.write_ending(self._pipeline.log_dir, error, summary or {"finished": True})
        self.recorder.close()

    def _describe_the_run(self, record: StepRecord) -> None:
        """Adds to the log's first line what the report's advice depends on."""
        if any(rule.limits_elements for rule in every_rule(self._pipeline.clipper)):
            record.log["limits_elements"] = True
        if not record.is_measured:
            return
        optimizers = self._pipeline.require_training().optimizers
        record.log.update(optimizer_kind=optimizers.kind(), framework=self._pipeline.framework)
        if any(finds_its_own_rate(group) for _, group in optimizers.groups()):
            record.log["finds_its_own_rate"] = True
