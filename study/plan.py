"""What the study runs: the workloads, the seeds and the blocks."""

from typing import Any, Dict, NamedTuple, Optional, Tuple

Block = Optional[Dict[str, Any]]


class Workload(NamedTuple):
    name: str
    problem: str
    optimizer: str
    """`"sgd"`, `"momentum"` (0.9), `"muon"`, `"lion"`, `"stable_adamw"`, `"adam"` and so on."""
    lr: float
    warmup: bool = False
    corrupt_every: int = 0
    """Such a batch has random targets, and its loss is multiplied by 100."""
    first_limit: float = 0.25
    """Where the sweep of `max_norm` starts."""
    seeds: Tuple[int, ...] = (10, 11, 12, 13)
    decay: Optional[bool] = None
    """By default, a rate decays if it has a warm-up."""


# The constants of `auto` were chosen on these, and on variants of them, with seeds 4 to 9.
CHOOSING = [
    Workload("Tagger, SGD 4", "Tagger", "sgd", 4),
    Workload("Tagger, AdamW, corrupted", "Tagger", "adamw", 0.01, corrupt_every=25),
    Workload("Word LSTM, SGD 20", "WordLstm", "sgd", 20, first_limit=0.125),
    Workload("Transformer, AdamW", "Transformer", "adamw", 0.01, warmup=True),
    Workload("CNN, momentum 0.5", "Digits", "momentum", 0.5, first_limit=0.125),
    Workload("CNN, momentum 0.03", "Digits", "momentum", 0.03, first_limit=2),
    Workload("Regression, SGD 0.5", "Regression", "sgd", 0.5, first_limit=0.125),
    Workload("Tagger, momentum 1", "Tagger", "momentum", 1, first_limit=0.125),
    Workload("Regression, momentum 0.3", "Regression", "momentum", 0.3, first_limit=0.0625),
]

# These had no part in the choice.
HELD_OUT = [
    Workload("Word LSTM, momentum 5", "WordLstm", "momentum", 5, first_limit=0.0625),
    Workload("Character LSTM, momentum 1, corrupted", "CharacterLstm", "momentum", 1, False, 20),
    Workload("Transformer, AdamW, corrupted", "Transformer", "adamw", 0.03, True, 20),
    Workload("Transformer, SGD 5", "Transformer", "sgd", 5, warmup=True),
    Workload("CNN, momentum 0.2, corrupted", "Digits", "momentum", 0.2, corrupt_every=20),
    Workload("Autoencoder, momentum 3", "Autoencoder", "momentum", 3, first_limit=0.03125),
    Workload("MiniLM, AdamW", "FineTune", "adamw", 5e-4, True, first_limit=0.5, seeds=(10, 11, 12)),
]

WORKLOADS = CHOOSING + HELD_OUT

UNTUNED: Dict[str, Block] = {
    "None": None,
    "`autoclip`": {"type": "autoclip"},
    "`zclip`": {"type": "zclip"},
    "`adagc`": {"type": "adagc"},
    "Lowest of 7": {"type": "autoclip", "percentile": 0, "history_size": 7, "scope": "parameter"},
    "`auto`": {"type": "auto"},
}

MARGINS = {"points": 2.0, "nats": 0.03}
"""How far behind the tuned threshold still counts as level with it."""


def fixed(limit: float) -> Block:
    return {"type": "norm", "max_norm": limit}
