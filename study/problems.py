"""The study's models and data. Each problem gives a model, batches, a loss and a score."""

import math
import random
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Tuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from study import corpus

Batch = Tuple[Any, Tensor]

PADDING = -100
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Problem:
    """A classifier, scored by its accuracy in percent, unless a subclass says otherwise."""

    unit = "points"
    max_norm: Optional[float] = None
    """The limit that its author trains with. It applies only where there is no block."""
    steps: int
    classes: int
    validation: List[Batch]

    def model(self) -> nn.Module:
        raise NotImplementedError

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())

    def corrupted(self, targets: Tensor) -> Tensor:
        return torch.where(targets == PADDING, targets, torch.randint_like(targets, self.classes))

    def score(self, model: nn.Module) -> float:
        right = total = 0
        for inputs, targets in self.validation:
            right += int((model(inputs).argmax(-1) == targets).sum())
            total += int((targets != PADDING).sum())
        return 100 * right / total

    def worst_score(self) -> float:
        return 0.0


class Tagger(Problem):
    """Parts of speech, from a 32-wide embedding and a 64-unit ReLU RNN."""

    steps = 520

    def __init__(self, folder: Path) -> None:
        data = corpus.load(folder)
        self.words = _index(word.lower() for words in data.train for word, _ in words)
        self.tags = {tag: i for i, tag in enumerate(_tags(data))}
        self.classes = len(self.tags)
        self.train = [self._batch(group) for group in _by_length(data.train, 16)]
        self.validation = [self._batch(group) for group in _by_length(data.dev, 256)]

    def _batch(self, sentences: List[corpus.Sentence]) -> Batch:
        words = [[self.words.get(word.lower(), 0) for word, _ in each] for each in sentences]
        tags = [[self.tags[tag] for _, tag in each] for each in sentences]
        return _padded(words, 0), _padded(tags, PADDING)

    def model(self) -> nn.Module:
        embedding = nn.Embedding(len(self.words) + 1, 32)
        nn.init.xavier_uniform_(embedding.weight)
        rnn = nn.RNN(32, 64, nonlinearity="relu", batch_first=True)
        return nn.Sequential(embedding, Outputs(rnn), nn.Linear(64, self.classes))

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        while True:
            yield from chance.sample(self.train, len(self.train))


class FineTune(Tagger):
    """Parts of speech, from a pretrained six-layer encoder whose embeddings stay frozen."""

    steps, layers = 60, 6

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        data = corpus.load(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self.tags = {tag: i for i, tag in enumerate(_tags(data))}
        self.classes = len(self.tags)
        train, dev = ([each for each in part if 6 <= len(each) <= 20] for part in data[:2])
        self.train = [self._batch(group) for group in _by_length(train, 8)]
        self.validation = [self._batch(group) for group in _by_length(dev[::4], 64)]

    def _batch(self, sentences: List[corpus.Sentence]) -> Batch:
        words = [[word for word, _ in each] for each in sentences]
        pieces = self.tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        tags = torch.full_like(pieces["input_ids"], PADDING)
        for row, sentence in enumerate(sentences):
            for position, (_, tag) in enumerate(sentence):
                span = pieces.word_to_tokens(row, position)
                if span is not None:
                    tags[row, span.start] = self.tags[tag]
        return dict(pieces), tags

    def model(self) -> nn.Module:
        from transformers import AutoModelForTokenClassification

        encoder = AutoModelForTokenClassification.from_pretrained(ENCODER, num_labels=self.classes)
        del encoder.base_model.encoder.layer[self.layers :]
        encoder.base_model.embeddings.requires_grad_(False)
        return Logits(encoder)


class Lora(FineTune):
    """The same, with rank-8 adapters on the queries and values, and the encoder frozen."""

    def model(self) -> nn.Module:
        model = super().model()
        for layer in model.encoder.base_model.requires_grad_(False).encoder.layer:
            attention = layer.attention.self
            attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)
        return model


class LanguageModel(Problem):
    """Scored by minus the validation loss, in nats a token."""

    unit = "nats"
    rows, length = 16, 32

    def __init__(self, folder: Path) -> None:
        train, dev = (self.tokens(part) for part in corpus.load(folder)[:2])
        index = _index(train, least=5)
        self.classes = len(index) + 1
        self.train, held_out = (torch.tensor([index.get(t, 0) for t in x]) for x in (train, dev))
        windows = held_out[:20_000].unfold(0, self.length + 1, self.length)
        self.validation = [(windows[:, :-1], windows[:, 1:])]

    def tokens(self, sentences: List[corpus.Sentence]) -> List[str]:
        return list("\n".join(" ".join(word.lower() for word, _ in each) for each in sentences))

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        windows = self.train.unfold(0, self.length + 1, 1)
        while True:
            chosen = windows[[chance.randrange(len(windows)) for _ in range(self.rows)]]
            yield chosen[:, :-1], chosen[:, 1:]

    def score(self, model: nn.Module) -> float:
        ((inputs, targets),) = self.validation
        return -float(self.loss(model(inputs), targets))

    def worst_score(self) -> float:
        return -math.log(self.classes)  # That of a uniform guess.


class WordLstm(LanguageModel):
    steps = 300

    def tokens(self, sentences: List[corpus.Sentence]) -> List[str]:
        return [word.lower() for each in sentences for word, _ in [*each, ("\n", "")]]

    def model(self) -> nn.Module:
        embedding = nn.Embedding(self.classes, 64)
        nn.init.uniform_(embedding.weight, -0.1, 0.1)
        lstm = nn.LSTM(64, 64, batch_first=True)
        return nn.Sequential(embedding, Outputs(lstm), nn.Linear(64, self.classes))


class CharacterLstm(LanguageModel):
    steps = 400

    def model(self) -> nn.Module:
        lstm = nn.LSTM(32, 96, batch_first=True)
        layers = nn.Embedding(self.classes, 32), Outputs(lstm), nn.Linear(96, self.classes)
        return nn.Sequential(*layers)


class Transformer(LanguageModel):
    steps = 300

    def model(self) -> nn.Module:
        return _CausalTransformer(self.classes, self.length)


class Digits(Problem):
    """A small CNN on scikit-learn's copy of the UCI handwritten digits."""

    steps, classes = 300, 10

    def __init__(self, folder: Path) -> None:
        from sklearn.datasets import load_digits

        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = ((images - images.mean()) / images.std()).float().view(-1, 1, 8, 8)
        self.train = images[:1200], labels[:1200]
        self.validation = [(images[1200:], labels[1200:])]

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1)),
            *(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 64)),
            *(nn.ReLU(), nn.Linear(64, 10)),
        )

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        inputs, targets = self.train
        while True:
            chosen = chance.sample(range(len(targets)), 32)
            yield inputs[chosen], targets[chosen]


class ResNet(Digits):
    """The same digits, through two residual blocks with batch norm."""

    def model(self) -> nn.Module:
        stem = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*stem, _Residual(16), _Residual(16), nn.Flatten(), nn.Linear(256, 10))


class Regression(Digits):
    """An MLP on Friedman's first function, scored by minus the log of its error, in nats."""

    unit = "nats"
    steps = 800

    def __init__(self, folder: Path) -> None:
        from sklearn.datasets import make_friedman1

        inputs, targets = (
            torch.tensor((values - values.mean()) / values.std()).float()
            for values in make_friedman1(6000, noise=2.0, random_state=0)
        )
        self.train = inputs[:4000], targets[:4000]
        self.validation = [(inputs[4000:], targets[4000:])]

    def model(self) -> nn.Module:
        layers = nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        return nn.Sequential(*layers)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs[:, 0], targets)

    def corrupted(self, targets: Tensor) -> Tensor:
        return torch.randn_like(targets)

    def score(self, model: nn.Module) -> float:
        ((inputs, targets),) = self.validation
        return -0.5 * float(self.loss(model(inputs), targets).log())


class Autoencoder(Regression):
    """An MLP that rebuilds the digits' pixels, from 0 to 1, through 16 units."""

    steps = 400

    def __init__(self, folder: Path) -> None:
        from sklearn.datasets import load_digits

        pixels = torch.tensor(load_digits().data).float() / 16
        self.train = pixels[:1200], pixels[:1200]
        self.validation = [(pixels[1200:], pixels[1200:])]

    def model(self) -> nn.Module:
        layers = nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 64)
        return nn.Sequential(*layers)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)


class Ratings(Regression):
    """Completes a noisy matrix of rank 4 from two embeddings, most of whose rows sit idle."""

    steps = 600

    def __init__(self, folder: Path) -> None:
        chance = torch.Generator().manual_seed(0)
        rows, columns = torch.randn(2, 100, 4, generator=chance) / 4**0.25
        pairs = torch.randint(100, (9000, 2), generator=chance)
        ratings = (rows[pairs[:, 0]] * columns[pairs[:, 1]]).sum(1)
        ratings += 0.5 * torch.randn(9000, generator=chance)
        self.train = pairs[:7000], ratings[:7000]
        self.validation = [(pairs[7000:], ratings[7000:])]

    def model(self) -> nn.Module:
        return _Factors(100, 8)


@lru_cache(maxsize=None)
def load(kind: Any, folder: Path) -> Any:
    return kind(folder)


class Outputs(nn.Module):
    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, inputs: Tensor) -> Tensor:
        return self.recurrent(inputs)[0]


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + 2 * self.up(self.down(inputs))


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        convolutions = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        first, second = convolutions
        super().__init__(first, nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + super().forward(inputs)).relu()


class _Factors(nn.Module):
    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.rows, self.columns = (nn.Parameter(0.1 * torch.randn(size, rank)) for _ in range(2))
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.rows[pairs[:, 0]] * self.columns[pairs[:, 1]]).sum(1, True) + self.offset


class Logits(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, inputs: Dict[str, Tensor]) -> Tensor:
        return self.encoder(**inputs).logits


class _CausalTransformer(nn.Module):
    def __init__(self, classes: int, length: int, width: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))
        self.mask = torch.full((length, length), -math.inf).triu(1)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.embedding(inputs) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask)
        return self.head(hidden)


def _index(tokens: Iterable[str], least: int = 2) -> Dict[str, int]:
    """Numbers the common tokens from 1, which leaves 0 for the rest."""
    common = [token for token, count in Counter(tokens).items() if count >= least]
    return {token: i for i, token in enumerate(common, 1)}


def _tags(data: corpus.Corpus) -> List[str]:
    return sorted({tag for sentence in data.train + data.dev for _, tag in sentence})


def _by_length(sentences: List[corpus.Sentence], size: int) -> List[List[corpus.Sentence]]:
    ordered = sorted(sentences, key=len)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _padded(rows: List[List[int]], value: int) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)
