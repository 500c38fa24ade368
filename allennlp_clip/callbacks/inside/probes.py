"""All that looks inside one model. The step path calls it at three points."""

from typing import Any, Callable, Dict, Optional

import numpy as np

from allennlp_clip.callbacks.inside import attention, layers
from allennlp_clip.callbacks.inside.logits import Logits
from allennlp_clip.callbacks.inside.nonfinite import Tracer
from allennlp_clip.callbacks.inside.qk_clip import QkClip
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.record import StepRecord
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.config.run_settings import RunSettings
from allennlp_clip.storage.snapshots.trained import Trained


class Probes:
    """Without a model it does nothing. `steps` gives the count of completed steps."""

    def __init__(self) -> None:
        self._tracer: Optional[Tracer] = None
        self._layers: Optional[layers.Layers] = None
        self._logits: Optional[Logits] = None
        self._clip: Optional[QkClip] = None
        self._every = 0

    def __reduce__(self) -> Any:
        return Probes, ()

    def watch(
        self, trained: Trained, ranks: Ranks, settings: RunSettings, steps: Callable[[], int]
    ) -> None:
        model, limit = trained.module, settings.max_attention_logit
        self._every = every = settings.log_activations_every or 0
        if model is None:
            for key in settings.model_keys():
                raise ConfigurationError(f"{key} needs the model, and not only its parameters.")
            return

        def is_due() -> bool:
            return steps() % every == 0

        if limit is not None:
            self._clip = QkClip(limit, model, trained, ranks)
            self._logits = Logits(self._clip.layers, lambda: True, checks_scaling=True)
        if every:
            self._layers = layers.Layers(model, is_due)
            self._logits = self._logits or Logits(
                attention.find(model), is_due, checks_scaling=False
            )
        self._tracer = Tracer(model)

    def close(self) -> None:
        for each in (self._tracer, self._layers, self._logits, self._clip):
            if each is not None:
                each.close()

    def before_clipping(self) -> None:
        if self._layers is not None:
            self._layers.before_clipping()

    def after_clipping(self, record: StepRecord, ranks: Ranks) -> None:
        if self._tracer is not None:
            self._tracer.check(record, ranks)

    def after_the_optimizer(self, record: StepRecord, ranks: Ranks) -> None:
        """Reads once from the device, and only on a step that has something to record."""
        is_recorded = bool(self._every) and (record.step - 1) % self._every == 0
        if self._logits is None or not (is_recorded or self._clip):
            return
        figures = self._layers.take() if self._layers else {}
        figures.update({("logits", name): each for name, each in self._logits.take().items()})
        transfer = Transfer()
        own = {key: transfer.fetch(each) for key, each in figures.items()}
        transfer.run()
        everyone = ranks.from_each(own)
        logits: Dict[str, np.ndarray] = {}
        for (kind, name), values in (item for each in everyone for item in each.items()):
            if kind == "logits":
                logits[name] = np.maximum(logits.get(name, values), values)
        if logits:
            record.more["max_attention_logit"] = np.concatenate(list(logits.values())).max()
        if is_recorded and self._layers is not None:
            names, norm = self._layers.by_name, record.result.norm
            record.more["layers"] = {n: layers.as_logged(n, everyone, norm) for n in names}
        if self._clip is not None and not record.result.skipped:
            self._clip.apply(logits)
