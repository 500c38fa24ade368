"""The problems of the healthy recipes. Each is scored by minus its validation loss."""

import math
import random
from pathlib import Path
from typing import Dict, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from study import problems
from study.problems import Batch, Problem


class ByLoss(Problem):
    unit = "loss"

    def score(self, model: nn.Module) -> float:
        losses = [float(self.loss(model(x), y)) for x, y in self.validation]
        return -sum(losses) / len(losses)

    def worst_score(self) -> float:
        return -math.inf


class Table(ByLoss):
    """Rows that `make` draws once. The last fifth is for validation."""

    steps, rows = 300, 32

    def __init__(self, folder: Path) -> None:
        torch.manual_seed(0)
        inputs, targets = self.make(folder)
        cut = len(inputs) * 4 // 5
        self.train = inputs[:cut], targets[:cut]
        self.validation = [(inputs[cut:], targets[cut:])]

    def make(self, folder: Path) -> Batch:
        raise NotImplementedError

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        inputs, targets = self.train
        generator = torch.Generator().manual_seed(chance.getrandbits(32))
        while True:
            chosen = torch.randint(len(inputs), (self.rows,), generator=generator)
            yield inputs[chosen], targets[chosen]


class Squares(Table):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)


class OwnLoss(Table):
    """The model returns each row's loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.mean()


class FarLine(Squares):
    """Linear regression, whose true weights are from 5 to 50."""

    def make(self, folder: Path) -> Batch:
        inputs = torch.randn(4000, 4)
        return inputs, inputs @ torch.tensor([[5.0], [-20], [35], [50]]) + torch.randn(4000, 1)

    def model(self) -> nn.Module:
        return nn.Linear(4, 1)


class Counts(Table):
    """Poisson regression on 200 rare features, from zero."""

    def make(self, folder: Path) -> Batch:
        inputs = (torch.rand(10_000, 200) < 0.02).float()
        return inputs, torch.poisson((inputs @ (0.5 * torch.randn(200, 1)) + 1).exp())

    def model(self) -> nn.Module:
        return _zeroed(nn.Linear(200, 1))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.poisson_nll_loss(outputs, targets, full=True)


class Probe(Table):
    """A linear classifier of the digits, from zero."""

    def make(self, folder: Path) -> Batch:
        from sklearn.datasets import load_digits

        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        order = torch.randperm(len(labels))
        return images[order].float() / 16, labels[order]

    def model(self) -> nn.Module:
        return _zeroed(nn.Linear(64, 10))


class Perceptron(Probe):
    def model(self) -> nn.Module:
        layers = nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10)
        return nn.Sequential(*layers)


class Convolutions(Probe):
    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 12, 3), nn.GroupNorm(3, 12), nn.SiLU()),
            *(nn.Conv2d(12, 24, 3, 2), nn.SiLU(), nn.Flatten(), nn.Linear(96, 10)),
        )


class Denoiser(Squares):
    """Takes noise out of the digits."""

    def make(self, folder: Path) -> Batch:
        images = Probe(folder).train[0].repeat(4, 1)
        return images + 0.3 * torch.randn_like(images), images

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64), nn.Sigmoid())


class Variational(OwnLoss):
    """A variational autoencoder of the digits."""

    def make(self, folder: Path) -> Batch:
        return Probe(folder).train

    def model(self) -> nn.Module:
        return _Variational()


class Mixture(OwnLoss):
    """Fits 16 Gaussians that start near the origin to points that lie far from it."""

    def make(self, folder: Path) -> Batch:
        points = (8 * torch.randn(5, 3))[torch.randint(5, (5000,))] + torch.randn(5000, 3)
        return points, points

    def model(self) -> nn.Module:
        return _Mixture()


class Field(Squares):
    """Fits a wavy surface, from its two coordinates."""

    steps, rows = 400, 64

    def make(self, folder: Path) -> Batch:
        points = 2 * torch.rand(5000, 2) - 1
        return points, (points @ (4 * torch.randn(2, 6))).sin().sum(1, True)

    def model(self) -> nn.Module:
        layers = nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        return nn.Sequential(*layers)


class ZeroBranches(Squares):
    """Imitates a random network, with residual branches and a head that start at zero."""

    def make(self, folder: Path) -> Batch:
        inputs = torch.randn(8000, 12)
        targets = (inputs @ torch.randn(12, 8) / 2).relu() @ torch.randn(8, 2)
        return inputs, targets + 0.3 * torch.randn_like(targets)

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(12, 32), _Branch(32), _Branch(32), _zeroed(nn.Linear(32, 2)))


class Adding(Squares):
    """A GRU adds the two numbers of ten that are marked."""

    def make(self, folder: Path) -> Batch:
        values, marks = torch.rand(6000, 10), (torch.rand(6000, 10).argsort(1) < 2).float()
        return torch.stack([values, marks], 2), (values * marks).sum(1, True)

    def model(self) -> nn.Module:
        return nn.Sequential(_Last(nn.GRU(2, 24, batch_first=True)), nn.Linear(24, 1))


class Window(Table):
    """Tags a word from the embeddings of it and its two neighbours, which start near zero."""

    rows = 64

    def make(self, folder: Path) -> Batch:
        tagger = problems.load(problems.Tagger, folder)
        words, tags = (torch.cat([each[i].flatten() for each in tagger.train]) for i in (0, 1))
        is_word = tags != problems.PADDING
        windows, tags = words[is_word].unfold(0, 3, 1), tags[is_word][1:-1]
        self.words, self.classes, order = len(tagger.words) + 1, 17, torch.randperm(len(tags))
        return windows[order], tags[order]

    def model(self) -> nn.Module:
        return nn.Sequential(_small(self.words, 16), nn.Flatten(), nn.Linear(48, self.classes))


class SkipGram(OwnLoss):
    """Tells a word's neighbour from a word that is drawn at random."""

    rows = 256

    def make(self, folder: Path) -> Batch:
        text = problems.load(problems.WordLstm, folder)
        self.words, pairs = text.classes, text.train.unfold(0, 2, 1)
        pairs = pairs[torch.randperm(len(pairs))]
        return torch.cat([pairs, torch.randint(self.words, (len(pairs), 1))], 1), pairs

    def model(self) -> nn.Module:
        return _SkipGram(self.words, self.words)


class Ranking(OwnLoss):
    """Matrix factorisation: which of two items does a user prefer?"""

    rows = 256

    def make(self, folder: Path) -> Batch:
        taste = torch.randn(200, 4) @ torch.randn(4, 200)
        user, first, second = torch.randint(200, (3, 40_000))
        swap = taste[user, first] - taste[user, second] < torch.randn(40_000)
        liked, other = torch.where(swap, second, first), torch.where(swap, first, second)
        return torch.stack([user, liked, other], 1), user

    def model(self) -> nn.Module:
        return _Ranking(200, 200)


class Relations(Squares):
    """Completes a tensor of three dimensions, from three embeddings that start near zero."""

    steps, rows = 400, 128

    def make(self, folder: Path) -> Batch:
        triples = torch.randint(40, (20_000, 3)) + torch.tensor([0, 40, 80])
        values = torch.randn(120, 3)[triples].prod(1).sum(1, True)
        return triples, values + 0.3 * torch.randn_like(values)

    def model(self) -> nn.Module:
        return _Product(120, 8)


class WordGru(ByLoss, problems.WordLstm):
    """A language model whose output layer is its embedding."""

    steps, length = 200, 16

    def model(self) -> nn.Module:
        embedding, head = _small(self.classes, 32), nn.Linear(32, self.classes)
        head.weight = embedding.weight
        return nn.Sequential(embedding, problems.Outputs(nn.GRU(32, 32, batch_first=True)), head)


class RnnTagger(ByLoss, problems.Tagger):
    steps = 260


class Adapters(ByLoss, problems.Lora):
    """LoRA on the first three layers of the pretrained encoder."""

    layers = 3


class AllWeights(ByLoss, problems.FineTune):
    layers = 3


class SoftPrompt(AllWeights):
    """Only eight made-up tokens and the head are trained."""

    def model(self) -> nn.Module:
        return _Prompted(super().model().encoder)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _small(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(0.02 * torch.randn(rows, width), freeze=False)


class _Branch(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, width), nn.ReLU(), _zeroed(nn.Linear(width, width)))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class _Last(problems.Outputs):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)[:, -1]


class _SkipGram(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = _small(rows, 16), _small(columns, 16)

    def scores(self, triples: Tensor) -> Tensor:
        return (self.rows(triples[:, :1]) * self.columns(triples[:, 1:])).sum(2)

    def forward(self, triples: Tensor) -> Tensor:
        return functional.softplus(self.scores(triples) * torch.tensor([-1, 1])).sum(1)


class _Ranking(_SkipGram):
    def forward(self, triples: Tensor) -> Tensor:
        return functional.softplus(self.scores(triples).diff())


class _Product(nn.Module):
    def __init__(self, rows: int, rank: int) -> None:
        super().__init__()
        self.factors = nn.Parameter(0.1 * torch.randn(rows, rank))

    def forward(self, triples: Tensor) -> Tensor:
        return self.factors[triples].prod(1).sum(1, True)


class _Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.means = nn.Parameter(0.1 * torch.randn(16, 3))
        self.log_widths = nn.Parameter(torch.zeros(16, 3))
        self.shares = nn.Parameter(torch.zeros(16))

    def forward(self, points: Tensor) -> Tensor:
        distances = ((points[:, None] - self.means) / self.log_widths.exp()).square() / 2
        return -(self.shares.log_softmax(0) - (distances + self.log_widths).sum(2)).logsumexp(1)


class _Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, images: Tensor) -> Tensor:
        mean, log_variance = self.encoder(images).chunk(2, 1)
        drawn = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return 10 * (self.decoder(drawn) - images).square().sum(1) + divergence


class _Prompted(nn.Module):
    def __init__(self, encoder: nn.Module, length: int = 8) -> None:
        super().__init__()
        encoder.base_model.requires_grad_(False)
        self.encoder = encoder
        self.prompt = nn.Parameter(0.02 * torch.randn(length, encoder.config.hidden_size))

    def forward(self, inputs: Dict[str, Tensor]) -> Tensor:
        words = self.encoder.get_input_embeddings()(inputs["input_ids"])
        joined = torch.cat([self.prompt.expand(len(words), -1, -1), words], 1)
        mask = functional.pad(inputs["attention_mask"], (len(self.prompt), 0), value=1)
        return self.encoder(inputs_embeds=joined, attention_mask=mask).logits[:, len(self.prompt) :]
