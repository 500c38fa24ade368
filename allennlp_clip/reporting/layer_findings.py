"""Says where in the model the trouble starts."""

from typing import Dict, Iterator, Optional, Tuple

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.origins import Origin
from allennlp_clip.diagnosis.series import Series, lower_median
from allennlp_clip.diagnosis.thresholds import EXPLOSION
from allennlp_clip.reporting.clipping_findings import Finding
from allennlp_clip.storage.log.reader import LoggedSteps

LARGE_LOGIT = 100
"""The limit that Kimi K2 and Megatron set."""

_LARGE_ACTIVATION = 1000  # A few products of such numbers overflow float16.


def courses(log: LoggedSteps, statistic: str) -> Dict[str, Series]:
    """Returns each layer's series of one statistic that `log_activations_every` records."""
    found: Dict[str, Dict[int, float]] = {}
    for step, layers in log.noted_objects("layers").items():
        for name, statistics in layers.items():
            value = statistics.get(statistic) if isinstance(statistics, dict) else None
            if isinstance(value, (int, float)) and 0 < value < 1e100:
                found.setdefault(name, {})[step] = value
    return {name: Series.of(values) for name, values in found.items()}


def layer_findings(log: LoggedSteps, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Yields where a NaN began, and which layer's logits or activations grew first."""
    for step, event in log.events.items():
        origin = Origin.from_log(event)
        # In a run that a rate has wrecked, it does not matter which module overflows first.
        if origin is not None and not (diagnosis.blames_the_rate and step >= diagnosis.since):
            yield "nonfinite_module", f"At step {step}, {origin}"
            break
    limit = max(LARGE_LOGIT, 2 * _number(log.block.get("max_attention_logit")))
    logits = courses(log, "attention_logit")
    # A pretrained model may have large logits from the start.
    growth = _first_past(logits, {n: max(limit, 2 * s.values[0]) for n, s in logits.items()})
    if growth is not None:
        yield (
            "attention_logits_growing",
            f"The attention logits are growing. {_told(logits, *growth)} Lower the rate, or set "
            f"max_attention_logit to {LARGE_LOGIT} or less.",
        )
    sizes = courses(log, "activation")
    growth = _first_past(sizes, {name: _too_large(size, diagnosis) for name, size in sizes.items()})
    if growth is not None:
        yield (
            "activations_growing",
            f"The activations are growing. {_told(sizes, *growth)} Lower the rate, add weight "
            "decay, or normalise that layer's output.",
        )


def _too_large(sizes: Series, diagnosis: Diagnosis) -> float:
    """Activations grow many times over in a healthy run, so that alone is no sign."""
    if not diagnosis.has_failed:
        return max(_LARGE_ACTIVATION, EXPLOSION * sizes.values[0])
    healthy = sizes.between(0, diagnosis.since - 1).values
    return EXPLOSION * lower_median(healthy if len(healthy) else sizes.values[:1])


def _first_past(series: Dict[str, Series], limits: Dict[str, float]) -> Optional[Tuple[str, int]]:
    """
    Returns the first layer to pass its limit, of those that end past it, and the record's index.
    """
    ending = [name for name, values in series.items() if values.values[-1] > limits[name]]
    passed = [(name, int((series[name].values > limits[name]).argmax())) for name in ending]
    return min(passed, key=lambda item: series[item[0]].steps[item[1]], default=None)


def _told(series: Dict[str, Series], name: str, index: int) -> str:
    steps, values = series[name]
    return (
        f"That began in '{name}', which went from {values[0]:.3g} to {values[index]:.3g} by step "
        f"{steps[index]}, and ends at {values[-1]:.3g}."
    )


def _number(value: object) -> float:
    return value if isinstance(value, (int, float)) else 0
