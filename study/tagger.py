"""One training run of the tagger, through the clipping trainer."""

import logging
import os
import random
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

import torch
from allennlp.common import Params
from allennlp.data import DataLoader, Instance, Token, Vocabulary
from allennlp.data.data_loaders.data_collator import allennlp_collate
from allennlp.data.fields import SequenceLabelField, TextField
from allennlp.data.samplers import BucketBatchSampler
from allennlp.data.token_indexers import SingleIdTokenIndexer
from allennlp.models import SimpleTagger
from allennlp.modules.seq2seq_encoders import RnnSeq2SeqEncoder
from allennlp.modules.text_field_embedders import BasicTextFieldEmbedder
from allennlp.modules.token_embedders import Embedding
from allennlp.nn.util import get_text_field_mask, sequence_cross_entropy_with_logits
from allennlp.training import Trainer

from allennlp_clip import NonFiniteGradientError
from study import corpus
from study.plan import Workload

EPOCHS = 4

Batch = Dict[str, Any]


class Job(NamedTuple):
    folder: Path
    workload: Workload
    block: Optional[dict]
    seed: int


class Tagger(SimpleTagger):
    """`simple_tagger` without its per-step metrics, and with the workload's faults."""

    def __init__(self, vocab: Vocabulary, workload: Workload) -> None:
        embedding = Embedding(32, vocab.get_vocab_size("tokens"))
        encoder = RnnSeq2SeqEncoder(32, 64, nonlinearity="relu")
        super().__init__(vocab, BasicTextFieldEmbedder({"tokens": embedding}), encoder)
        self.workload = workload
        self.batches = 0

    def logits(self, tokens: Any) -> Tuple[torch.Tensor, torch.Tensor]:
        mask = get_text_field_mask(tokens)
        encoded = self.encoder(self.text_field_embedder(tokens), mask)
        return self.tag_projection_layer(encoded), mask

    def forward(self, tokens: Any, tags: torch.Tensor) -> Dict[str, torch.Tensor]:
        self.batches += 1
        workload, weight = self.workload, self.workload.loss_scale
        if workload.mislabel_every and self.batches % workload.mislabel_every == 0:
            tags, weight = torch.randint_like(tags, self.num_classes), 100 * weight
        if workload.zero_every and self.batches % workload.zero_every == 0:
            weight = 0
        logits, mask = self.logits(tokens)
        return {"loss": weight * sequence_cross_entropy_with_logits(logits, tags, mask)}

    def get_metrics(self, reset: bool = False) -> Dict[str, float]:
        return {}


class Replay(DataLoader):
    """Batches made once, so that every rule meets the same ones in the same order."""

    def __init__(self, epochs: List[List[Batch]]) -> None:
        self._epochs = iter(epochs)

    def __iter__(self) -> Iterator[Batch]:
        return iter(next(self._epochs))

    def set_target_device(self, device: torch.device) -> None:
        pass


def start_worker() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (progress bars; errors reach the parent)


def accuracy(job: Job) -> float:
    """Validation accuracy after the last epoch, in percent. A run that crashes scores 0."""
    vocab, _, dev = _prepared(job.folder)
    loader = Replay(_epochs(job.folder, job.seed))
    torch.manual_seed(job.seed)
    model = Tagger(vocab, job.workload)
    settings = {
        "type": "clipping_gradient_descent",
        "num_epochs": EPOCHS,
        "cuda_device": -1,
        "optimizer": {"type": job.workload.optimizer, "lr": job.workload.lr},
        "gradient_clipper": job.block,
        "checkpointer": None,
        "enable_default_callbacks": False,
        "run_confidence_checks": False,
    }
    trainer = Trainer.from_params(
        Params(settings).duplicate(), model=model, data_loader=loader, serialization_dir=None
    )
    try:
        trainer.train()
    except (ValueError, NonFiniteGradientError) as error:
        if isinstance(error, ValueError) and "nan loss" not in str(error):
            raise
        return 0.0

    right = total = 0
    with torch.no_grad():
        for batch in dev:
            logits, mask = model.eval().logits(batch["tokens"])
            right += int(((logits.argmax(-1) == batch["tags"]) & mask).sum())
            total += int(mask.sum())
    return 100 * right / total


@lru_cache(maxsize=None)
def _prepared(folder: Path) -> Tuple[Vocabulary, List[Instance], List[Batch]]:
    data = corpus.load(folder)
    train, dev = list(map(_instance, data.train)), list(map(_instance, data.dev))
    vocab = Vocabulary.from_instances(train, min_count={"tokens": 2})
    vocab.add_tokens_to_namespace([tag for words in data.dev for _, tag in words], "labels")
    for instance in train + dev:
        instance.index_fields(vocab)
    return vocab, train, _batches(dev, 256)


@lru_cache(maxsize=None)
def _epochs(folder: Path, seed: int) -> List[List[Batch]]:
    train = _prepared(folder)[1]
    random.seed(seed)
    return [_batches(train, 16) for _ in range(EPOCHS)]


def _batches(instances: List[Instance], size: int) -> List[Batch]:
    indices = BucketBatchSampler(size, ["tokens"]).get_batch_indices(instances)
    return [allennlp_collate([instances[i] for i in batch]) for batch in indices]


def _instance(sentence: corpus.Sentence) -> Instance:
    indexers = {"tokens": SingleIdTokenIndexer(lowercase_tokens=True)}
    text = TextField([Token(word) for word, _ in sentence], indexers)
    return Instance({"tokens": text, "tags": SequenceLabelField([t for _, t in sentence], text)})
