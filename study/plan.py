"""What the study runs: the workloads, the sweeps and the untuned blocks."""

from typing import Any, Dict, List, NamedTuple, Optional

Block = Optional[Dict[str, Any]]

CHOOSING_SEEDS = (4, 5, 6, 7, 8, 9)
REPORTING_SEEDS = (1, 2, 3)


class Workload(NamedTuple):
    name: str
    optimizer: str
    lr: float
    loss_scale: float = 1
    mislabel_every: int = 0
    zero_every: int = 0


WORKLOADS = [
    Workload("SGD 4", "sgd", 4),
    Workload("Loss ×0.01", "sgd", 400, loss_scale=0.01),
    Workload("Loss ×100", "sgd", 0.04, loss_scale=100),
    Workload("SGD 1", "sgd", 1),
    Workload("Adam 0.05", "adam", 0.05),
    Workload("Mislabelled", "adam", 0.01, mislabel_every=25),
    Workload("Zeroed", "adam", 0.01, zero_every=5),
]

# The candidates all but ignore the loss's scale and zero norms, so the rest are left out.
CHOOSING_WORKLOADS = [w for w in WORKLOADS if w.loss_scale == 1 and not w.zero_every]

# Each limit is multiplied by the workload's loss scale.
SWEEPS = {
    "norm": ("max_norm", [0.03125, 0.0625, 0.125, 0.25, 0.5, 1, 2]),
    "value": ("clip_value", [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]),
}

UNTUNED: Dict[str, Block] = {
    "None": None,
    "`autoclip`": {"type": "autoclip"},
    "`zclip`": {"type": "zclip"},
    "`agc`": {"type": "agc"},
}


def _autoclip(percentile: int, history_size: Optional[int], scope: str = "global") -> Block:
    keys = {"percentile": percentile, "history_size": history_size, "scope": scope}
    return {"type": "autoclip", **keys}


# The leaders of each family in a wider search on the choosing seeds.
CANDIDATES: Dict[str, Block] = {
    "Median of all norms": _autoclip(50, None),
    "20th percentile of the last 20": _autoclip(20, 20),
    "Lowest of the last 5, by module": _autoclip(0, 5, "module"),
    "Lowest of the last 5, by parameter": _autoclip(0, 5, "parameter"),
    "Lowest of the last 7, by parameter": _autoclip(0, 7, "parameter"),
    "Chain: by parameter, then global": {
        "type": "chain",
        "clippers": [_autoclip(50, 20, "parameter"), _autoclip(20, 10)],
    },
    "`zclip`, uncapped, 2 steps of warm-up": {
        "type": "zclip",
        "max_norm": None,
        "warmup_steps": 2,
        "z_threshold": 1.5,
    },
}


def sweep(rule: str, workload: Workload) -> List[Block]:
    key, limits = SWEEPS[rule]
    return [{"type": rule, key: limit * workload.loss_scale} for limit in limits]


def choosing_blocks(workload: Workload) -> List[Block]:
    """The candidates, and the middle of each sweep as a bar to measure them against."""
    return [*CANDIDATES.values(), *sweep("norm", workload)[3:6:2], *sweep("value", workload)[2:4]]


def reporting_blocks(workload: Workload, chosen: str) -> List[Block]:
    fixed = [block for rule in SWEEPS for block in sweep(rule, workload)]
    return [*fixed, *UNTUNED.values(), CANDIDATES[chosen]]
