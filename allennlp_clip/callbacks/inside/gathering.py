"""Brings the values from inside the model to every rank, in one read and one exchange a step."""

from typing import Dict, List, Tuple

import numpy as np

from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.results import StepRecord


def gather(record: StepRecord, ranks: Ranks) -> List[Dict[Tuple[str, str], np.ndarray]]:
    """Returns each rank's `device_values`. Only the first call of a step reads them."""
    if record.values_by_rank is None:
        transfer = Transfer()
        own = {key: transfer.fetch(tensor) for key, tensor in record.device_values.items()}
        transfer.run()
        record.values_by_rank = ranks.from_each(own)
    return record.values_by_rank


def log_largest_logits(record: StepRecord, ranks: Ranks) -> Dict[str, np.ndarray]:
    """Logs the step's largest attention logit, and returns that of each head in each layer."""
    largest: Dict[str, np.ndarray] = {}
    for values in gather(record, ranks):
        for (kind, name), logits in values.items():
            if kind == "logits":
                largest[name] = np.maximum(largest.get(name, logits), logits)
    if largest:
        record.log["max_attention_logit"] = np.concatenate(list(largest.values())).max()
    return largest
