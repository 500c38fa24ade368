"""What the study runs: the workloads, the sweeps and the untuned blocks."""

from typing import NamedTuple

CHOOSING_SEEDS = (4, 5, 6)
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
