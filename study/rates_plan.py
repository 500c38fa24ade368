"""What the study of the learning rate runs."""

from typing import Dict, Tuple

from study.plan import Block, Workload

SEEDS = (10, 11, 12)
NORM, AUTO = {"type": "norm", "max_norm": 1}, {"type": "auto"}

SWEPT_PROBLEMS = ("Digits", "Tagger", "Transformer", "CharacterLstm", "ResNet", "Ratings")
SWEPT_RATES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
CONTENDERS: Dict[str, Tuple[str, Block]] = {
    "Norm limit of 1": ("adamw", NORM),
    "`autoclip`": ("adamw", {"type": "autoclip"}),
    "`zclip`": ("adamw", {"type": "zclip"}),
    "StableAdamW": ("stable_adamw", {"type": "monitor"}),
    "`auto`": ("adamw", AUTO),
}

SEARCHED_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
MULTIPLES = (1, 10, 100)
_USUAL, _HARD = [(True, True)], [(False, False)]
_SCHEDULES = {
    "adamw": [*_USUAL, (True, False), (False, True), *_HARD],
    "rmsprop": [*_USUAL, *_HARD],
    "muon": [*_USUAL, *_HARD],
}
CELLS = [
    Workload("", problem, optimizer, 0, warmup, seeds=SEEDS, decay=decay)
    for optimizer, schedules in _SCHEDULES.items()
    for warmup, decay in schedules
    for problem in ("Tagger", "WordLstm", "ResNet", "Ratings")
]
FINE_TUNES = [
    Workload("", problem, "adamw", rate, True, seeds=SEEDS, decay=True)
    for problem, rate in [("FineTune", 5e-4), ("Lora", 1e-2)]
]

MARGINS = {"points": (0.5, 2.0), "nats": (0.01, 0.05)}
"""What `auto` may cost at the best rate, and at a higher one."""


def swept(problem: str, contender: str, rate: float) -> Tuple[Workload, Block]:
    optimizer, block = CONTENDERS[contender]
    return Workload("", problem, optimizer, rate, True, seeds=SEEDS[:1], decay=True), block


def untrained(problem: str) -> Workload:
    return Workload("", problem, "sgd", 0.0, seeds=SEEDS[:1])


def times(workload: Workload, multiple: int) -> float:
    return float(f"{workload.lr * multiple:.3g}")
