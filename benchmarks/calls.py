"""The time of one whole call, beside torch's functions, the `autoclip` package and the limit."""

from typing import Callable, Dict

import torch
from autoclip.torch import QuantileClip
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from allennlp_clip import AutoClipper, GradientClipper, NormClipper, ValueClipper
from benchmarks.models import SHAPES, Model
from benchmarks.timing import Times, at_least, at_most, header, race, row

TARGETS = {"BERT-base": (1.1, 2), "BiLSTM tagger": (1.2, 2), "2,000 × 256": (1.5, 2)}


def primed(model: Model, norm: float, steps: int = 1000, scope: str = "global") -> AutoClipper:
    """An AutoClip that has recorded `steps` norms of about `norm`."""
    clipper = AutoClipper(scope=scope)
    clipper(model.named)
    state = clipper.state_dict()
    for part in state["rule"]["parts"].values():
        part.update(norms=norm * (1 + torch.rand(steps, dtype=torch.float64)), recorded=steps)
    clipper.load_state_dict(state)
    return clipper


def checked(clipper: GradientClipper, model: Model, clips: bool) -> Callable[[], None]:
    def call() -> None:
        if clipper(model.named).clipped != clips:
            raise AssertionError(f"{clipper!r} is not timed in the case that its row names.")

    return call


def time_calls(model: Model, clips: bool, rounds: int) -> Times:
    limit = 1.0 if clips else 1e6
    flat, source, half = torch.empty(model.size), torch.randn(model.size), torch.tensor(0.5)
    package = QuantileClip(model.parameters, quantile=0.1, global_threshold=True)
    runners: Dict[str, Callable[[], object]] = {
        "norm": checked(NormClipper(limit), model, clips),
        "autoclip": checked(primed(model, limit), model, clips),
        "layers": checked(primed(model, limit, scope="layer"), model, clips),
        "value": checked(ValueClipper(1 if clips else 10), model, clips),
        "torch norm": lambda: clip_grad_norm_(model.parameters, limit),
        "torch value": lambda: clip_grad_value_(model.parameters, 1 if clips else 10),
        "package": package.step,
        "flat read": flat.sum,
        "flat limit": lambda: (flat.sum(), flat.mul_(half) if clips else None),
    }

    def reset(name: str) -> None:
        if name.startswith("flat"):
            flat.copy_(source)
        else:
            model.reset()

    return race(runners, rounds, reset)


def main() -> None:
    results = {}
    header(
        "One call, in ms, and how many times faster it is than clip_grad_norm_",
        *("Gradients", "Clips", "Limit", "torch", "`autoclip` package", "`norm`", "`autoclip`"),
        *("`norm` speed-up", "`autoclip` speed-up"),
    )
    for name, shapes in SHAPES.items():
        model = Model(shapes())
        for clips, target in zip((True, False), TARGETS[name]):
            times = time_calls(model, clips, rounds=21 if model.size > 1e7 else 61)
            results[name, "yes" if clips else "no"] = times
            row(
                name,
                "yes" if clips else "no",
                *map(times.ms, ["flat limit", "torch norm", "package", "norm", "autoclip"]),
                *(at_least(times.ratio("torch norm", r), target) for r in ("norm", "autoclip")),
            )

    header(
        "Other ratios of time",
        *("Gradients", "Clips", "`norm` / limit", "`autoclip` / limit", "Per layer / global"),
        "`value` / (`clip_grad_value_` + one read)",
    )
    for (name, case), times in results.items():
        pairs = [("norm", "flat limit"), ("autoclip", "flat limit"), ("layers", "autoclip")]
        ratios = [times.ratio(*pair) for pair in pairs]
        if name == "BERT-base":
            cells = list(map(at_most, ratios, [1.5, 1.5, 1.25]))
        else:
            cells = [f"{ratio:.3g}×" for ratio in ratios]
        row(name, case, *cells, at_most(times.ratio("value", "torch value", "flat read"), 1))
