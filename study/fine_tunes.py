"""Fine-tunes of pretrained models, on which only the study of the report runs."""

from pathlib import Path
from typing import Any, List

import torch
from torch import Tensor, nn
from torch.nn import functional

from study import corpus, problems
from study.problems import ENCODER, Batch
from study.recipe_problems import ByLoss

_DECODER = "distilbert/distilgpt2"


class Sentences(problems.FineTune):
    """Does a sentence have a pronoun? All of the pretrained encoder's layers learn to tell."""

    outputs = 2

    def target(self, tags: List[str]) -> Any:
        return int("PRON" in tags)

    def _batch(self, sentences: List[corpus.Sentence]) -> Batch:
        texts = [" ".join(word for word, _ in each) for each in sentences]
        targets = [self.target([tag for _, tag in each]) for each in sentences]
        return dict(self.tokenizer(texts, padding=True, return_tensors="pt")), torch.tensor(targets)

    def model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification as Classifier

        encoder = Classifier.from_pretrained(ENCODER, num_labels=self.outputs)
        encoder.base_model.embeddings.requires_grad_(False)
        return problems.Logits(encoder)


class NounCount(ByLoss, Sentences):
    """Counts a sentence's nouns, and trains only the biases and the head."""

    steps, outputs = 90, 1

    def target(self, tags: List[str]) -> Any:
        return [float(tags.count("NOUN"))]

    def model(self) -> nn.Module:
        model = super().model()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith("bias") or "classifier" in name)
        return model

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)


class Continuation(ByLoss, problems.Tagger):
    """LoRA on the attention of a pretrained language model, which learns the treebank's text."""

    steps = 45

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(_DECODER)
        texts = (" ".join(w for each in part for w, _ in each) for part in corpus.load(folder)[:2])
        train, dev = (
            torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 33, 32)
            for text in texts
        )
        self.train, self.validation = _shifted(train, 2), _shifted(dev[::50], 8)

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        decoder = AutoModelForCausalLM.from_pretrained(_DECODER).requires_grad_(False)
        for block in decoder.transformer.h:
            layer = block.attn.c_attn
            layer.in_features, layer.out_features = layer.weight.shape
            block.attn.c_attn = problems.Adapted(layer)
        return problems.Logits(decoder)


def _shifted(windows: Tensor, rows: int) -> List[Batch]:
    return [({"input_ids": each[:, :-1]}, each[:, 1:]) for each in windows.split(rows)]
