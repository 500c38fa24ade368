"""The time of one whole call, beside torch's own functions doing the same job."""

from typing import Any, Callable, Dict, NamedTuple, Optional

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from allennlp_clip import AutoClipper, GradientClipper, History, NormClipper, ValueClipper
from benchmarks.models import SHAPES, Model
from benchmarks.timing import header, race, row


class Case(NamedTuple):
    shapes: str
    rule: str
    clips: bool
    dtype: torch.dtype = torch.float32
    scaled: bool = False
    half_zero: bool = False

    def __str__(self) -> str:
        notes = {
            "bf16": self.dtype == torch.bfloat16,
            "scaler": self.scaled,
            "half are zero": self.half_zero,
        }
        return ", ".join([self.shapes, *filter(notes.__getitem__, notes)])


BERT, LSTM, TINY = SHAPES
CASES = [
    *(Case(shapes, "norm", clips) for shapes in SHAPES for clips in (True, False)),
    Case(BERT, "norm", True, torch.bfloat16),
    Case(BERT, "norm", False, torch.bfloat16),
    Case(BERT, "norm", True, scaled=True),
    Case(BERT, "norm", False, half_zero=True),
    Case(BERT, "autoclip", True),
    Case(BERT, "autoclip, by layer", True),
    Case(TINY, "norm, by parameter", True),
    Case(TINY, "autoclip, by parameter", True),
    Case(BERT, "value", True),
    Case(TINY, "value", True),
]


def primed(model: Model, norm: float, steps: int = 1000, scope: str = "global") -> AutoClipper:
    """An AutoClip that has recorded `steps` norms of about `norm`."""
    clipper = AutoClipper(scope=scope)
    clipper(model.named)
    for part in clipper.state["parts"].values():
        part["history"] = History(
            None, (norm * (1 + torch.rand(steps, dtype=torch.float64))).tolist()
        )
    return clipper


def new_clipper(case: Case, model: Model) -> GradientClipper:
    limit, scope = 1.0 if case.clips else 1e6, case.rule.partition("by ")[2] or "global"
    if case.rule.startswith("autoclip"):
        return primed(model, limit, scope=scope)
    return ValueClipper(limit) if case.rule == "value" else NormClipper(limit, scope=scope)


def time_case(case: Case, device: str) -> Optional[Any]:
    if case.scaled and device == "cpu" and not hasattr(torch.amp, "GradScaler"):
        return None
    model = Model(SHAPES[case.shapes](), case.dtype, device, case.half_zero)
    clipper, limit = new_clipper(case, model), 1.0 if case.clips else 1e6
    optimizer, scaler = torch.optim.SGD(model.parameters, 0.1), None
    if case.scaled:
        settings = {"init_scale": 4.0, "growth_interval": 10**9}
        scaler = (
            torch.amp.GradScaler("cpu", **settings)
            if device == "cpu"
            else torch.cuda.amp.GradScaler(**settings)
        )
        scaler.scale(torch.ones((), device=device))

    def ours() -> None:
        if clipper(model.named, optimizer if scaler else None, scaler).clipped != case.clips:
            raise AssertionError(f"{clipper!r} is not timed in the case that its row names.")

    def theirs() -> None:
        if scaler:
            scaler.unscale_(optimizer)
        if case.rule == "value":
            total_norm(model.gradients)
            clip_grad_value_(model.parameters, limit)
        else:
            clip_grad_norm_(model.parameters, limit)

    def reset(_: str) -> None:
        model.reset()
        if scaler:
            scaler._per_optimizer_states.clear()

    return race({"ours": ours, "torch": theirs}, 31 if model.size > 1e7 else 101, reset)


def total_norm(gradients: list) -> torch.Tensor:
    if hasattr(torch.nn.utils, "get_total_norm"):
        return torch.nn.utils.get_total_norm(gradients)
    return torch.stack([gradient.norm() for gradient in gradients]).norm()


def auto_against_norm(device: str) -> float:
    """Over 16 steps at a time, since that is how often 'auto' reads the weights."""
    model = Model(SHAPES[BERT](), device=device)
    optimizer = torch.optim.SGD(model.parameters, 1e-12)

    def steps(block: Dict[str, Any]) -> Callable[[], None]:
        clipper = GradientClipper.from_config(block)
        return lambda: [clipper(model.named, optimizer, loss=1.0) for _ in range(16)]

    runners = {"auto": steps({"type": "auto"}), "norm": steps({"type": "norm", "max_norm": 1e6})}
    return race(runners, 9, warmup=1).ratio("auto", "norm")


def main(device: str = "cpu") -> None:
    header("One call, in ms", "Gradients", "Rule", "Clips", "torch", "Ours", "Speed-up")
    for case in CASES:
        times = time_case(case, device)
        if times is not None:
            figures = times.ms("torch"), times.ms("ours"), f"{times.ratio('torch', 'ours'):.2f}"
            row(case, case.rule, "yes" if case.clips else "no", *figures)
    print(
        f"\n`auto` / `norm` on BERT-base under SGD, not clipping: {auto_against_norm(device):.2f}"
    )
