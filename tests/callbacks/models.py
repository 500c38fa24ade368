"""Small models of real architectures, each with a function that gives its loss on a batch."""

import pytest
import torch
from torch import nn

from allennlp_clip import attach

WORDS = 40


def batch(seed, rows=4, length=12):
    """Half of the rows end in padding."""
    ids = torch.randint(WORDS, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[::2, length // 2 :] = 0
    return ids, mask


class Torch(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, ids, mask):
        states = self.encoder(self.embedding(ids), src_key_padding_mask=mask == 0)
        return nn.functional.cross_entropy(self.head(states).flatten(0, 1), ids.flatten())


class HuggingFace(nn.Module):
    def __init__(self, kind, **more):
        super().__init__()
        transformers = pytest.importorskip("transformers", "4.48")
        sizes = {"vocab_size": WORDS, "hidden_size": 16, "num_attention_heads": 4}
        sizes.update(num_hidden_layers=2, intermediate_size=32, num_key_value_heads=2)
        config = transformers.AutoConfig.for_model(kind, **{**sizes, **more})
        task = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
        self.lm = getattr(transformers, task).from_config(config)

    def forward(self, ids, mask):
        return self.lm(input_ids=ids, attention_mask=mask, labels=ids).loss


class AllenNlp(nn.Module):
    def __init__(self):
        super().__init__()
        transformer = pytest.importorskip("allennlp.modules.transformer")
        self.embedding = nn.Embedding(WORDS, 16)
        self.stack = transformer.TransformerStack(2, None, 16, 32, 4)

    def forward(self, ids, mask):
        states = self.stack(self.embedding(ids), mask.bool()).final_hidden_states
        return nn.functional.cross_entropy(states.flatten(0, 1), ids.flatten() % 16)


def build(kind, **more):
    torch.manual_seed(0)
    own = {"torch": Torch, "allennlp": AllenNlp}
    return (own[kind](**more) if kind in own else HuggingFace(kind, **more)).train()


def train(model, block, folder=None, steps=3, rate=0.01, batches=batch):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    pipeline = attach(block, model, optimizer, log_dir=folder)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(*batches(step))
        loss.backward()
        pipeline.observe(loss)
        optimizer.step()
    pipeline.close()
    return model
