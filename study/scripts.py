"""
Recipes from public scripts, rebuilt with their authors' models, optimizers, rates and batch sizes.

Each docstring names its source. A long run is cut to its first `steps`. Where a script downloads
data, a stand-in takes its place: the UCI digits enlarged to MNIST's size, or the treebank's words.
"""

import math
import random
from pathlib import Path
from typing import Callable, Iterator, List, Tuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from study import corpus
from study import script_models as models
from study.problems import PADDING, Batch, Outputs
from study.recipe_problems import ByLoss


class Script(ByLoss):
    """Draws a new batch for each step, and one more for validation. The optimizer is Adam."""

    rate: float
    rows: int

    def __init__(self, folder: Path) -> None:
        torch.manual_seed(0)
        self.prepare(folder)
        self.validation = [self.held_out()]

    def prepare(self, folder: Path) -> None:
        """Makes whatever data stays the same throughout."""

    def draw(self, rows: int) -> Batch:
        raise NotImplementedError

    def held_out(self) -> Batch:
        return self.draw(2000)

    def batches(self, chance: random.Random) -> Iterator[Batch]:
        while True:
            yield self.draw(self.rows)

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)


class FullBatch(Script):
    """Fits one batch, and is scored on it."""

    rows = 0
    batch: Batch

    def draw(self, rows: int) -> Batch:
        return self.batch


class OwnLoss(Script):
    """The model returns each row's loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.mean()


class Rows(Script):
    """Draws from the first four fifths of a table, and is scored on the rest."""

    table: Batch

    def draw(self, rows: int) -> Batch:
        inputs, targets = self.table
        chosen = torch.randint(len(inputs) * 4 // 5, (rows,))
        return inputs[chosen], targets[chosen]

    def held_out(self) -> Batch:
        inputs, targets = self.table
        return inputs[len(inputs) * 4 // 5 :], targets[len(inputs) * 4 // 5 :]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


class Images(Rows):
    """Classifies digits of 28 × 28 pixels, and is scored by its accuracy."""

    unit = "points"

    def prepare(self, folder: Path) -> None:
        self.table = digits(28)

    def score(self, model: nn.Module) -> float:
        ((images, labels),) = self.validation
        return 100 * float((model(images).argmax(1) == labels).float().mean())


# These had a say in the design of `auto`.


class GaussianProcess(FullBatch, OwnLoss):
    """GPyTorch's first tutorial (cornellius-gp/gpytorch)."""

    rate, steps = 0.1, 50

    def prepare(self, folder: Path) -> None:
        x = torch.linspace(0, 1, 100)
        points = torch.stack([x, (2 * math.pi * x).sin() + 0.2 * torch.randn(100)])
        self.batch = points, points

    def model(self) -> nn.Module:
        return models.GaussianProcess()


class Diffusion(Script):
    """tanelp/tiny-diffusion, on its two moons."""

    rate, steps, rows, max_norm = 1e-3, 500, 32, 1.0

    def draw(self, rows: int) -> Batch:
        time, noise = torch.randint(50, (rows, 1)), torch.randn(rows, 2)
        kept = (1 - torch.linspace(1e-4, 0.02, 50)).cumprod(0)[time]
        points = kept.sqrt() * 2 * _moons(rows, 0.03) + (1 - kept).sqrt() * noise
        return torch.cat([25 * points, time], 1), noise

    def model(self) -> nn.Module:
        return models.Denoiser()

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, rate)


class WideDropout(FullBatch):
    """MorvanZhou/PyTorch-Tutorial, lesson 503."""

    rate, steps = 0.01, 500

    def prepare(self, folder: Path) -> None:
        x = torch.linspace(-1, 1, 20)[:, None]
        self.batch = x, x + 0.3 * torch.randn_like(x)

    def model(self) -> nn.Module:
        return _stack([1, 300, 300, 1], lambda: nn.Sequential(nn.Dropout(), nn.ReLU()))


class SineToCosine(Script):
    """MorvanZhou/PyTorch-Tutorial, lesson 403, with a state that starts afresh on each step."""

    rate, steps, rows = 0.02, 100, 1

    def draw(self, rows: int) -> Batch:
        angles = math.pi * (torch.randint(2, (rows, 1, 1)) + torch.arange(10)[:, None] / 10)
        return angles.sin(), angles.cos()

    def model(self) -> nn.Module:
        return nn.Sequential(Outputs(nn.RNN(1, 32, batch_first=True)), nn.Linear(32, 1))


class AdadeltaCnn(Images):
    """pytorch/examples, mnist."""

    rate, steps, rows = 1.0, 80, 64

    def prepare(self, folder: Path) -> None:
        images, labels = digits(28)
        self.table = (images - images.mean()) / images.std(), labels

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout()),
            nn.Linear(128, 10),
        )

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adadelta(parameters, rate)


class DeepSet(Script):
    """juho-lee/set_transformer, the regression on a set's largest number."""

    rate, steps, rows = 1e-4, 300, 1024

    def draw(self, rows: int) -> Batch:
        numbers = torch.randint(1, 100, (rows, int(torch.randint(1, 11, ())), 1)).float()
        return numbers, numbers.amax(1)

    def model(self) -> nn.Module:
        encoder, decoder = _stack([1, 64, 64, 64, 64], nn.ReLU), _stack([64, 64, 1], nn.ReLU)
        return nn.Sequential(encoder, nn.AdaptiveMaxPool2d((1, 64)), nn.Flatten(), decoder)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.l1_loss(outputs, targets)


class Spring(FullBatch):
    """greydanus/hamiltonian-nn, the baseline network of the spring."""

    rate, steps = 1e-3, 300

    def prepare(self, folder: Path) -> None:
        radii, angles = 0.1 + 0.9 * torch.rand(750, 1), 2 * math.pi * torch.rand(750)
        states = radii * torch.stack([angles.cos(), angles.sin()], 1)
        flow = 2 * states.flip(1) * torch.tensor([1, -1])
        self.batch = states + 0.1 * torch.randn_like(states), flow

    def model(self) -> nn.Module:
        network = _stack([2, 200, 200, 2], nn.Tanh)
        for layer in network[::2]:
            nn.init.orthogonal_(layer.weight)
        return network

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, weight_decay=1e-4)


# These had none.


class TanhAutoencoder(Rows):
    """MorvanZhou/PyTorch-Tutorial, lesson 404."""

    rate, steps, rows = 5e-3, 400, 64

    def prepare(self, folder: Path) -> None:
        pixels = digits(28)[0].flatten(1)
        self.table = pixels, pixels

    def model(self) -> nn.Module:
        widths = [784, 128, 64, 12, 3]
        return nn.Sequential(_stack(widths, nn.Tanh), _stack(widths[::-1], nn.Tanh), nn.Sigmoid())

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)


class SmallCnn(Images):
    """MorvanZhou/PyTorch-Tutorial, lesson 401."""

    rate, steps, rows = 1e-3, 150, 50

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
        )


class RowLstm(Images):
    """MorvanZhou/PyTorch-Tutorial, lesson 402."""

    rate, steps, rows = 0.01, 300, 64

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(1, 2), models.LastState(28, 64), nn.Linear(64, 10))


class Vae(OwnLoss, Rows):
    """yunjey/pytorch-tutorial, the variational autoencoder."""

    rate, steps, rows = 1e-3, 200, 128

    def prepare(self, folder: Path) -> None:
        images, labels = digits(28)
        self.table = images.flatten(1), labels

    def model(self) -> nn.Module:
        return models.Vae(_stack([784, 400, 40], nn.ReLU), _stack([20, 400, 784], nn.ReLU))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.sum()


class TwoLayers(FullBatch):
    """jcjohnson/pytorch-examples, the two-layer net with an optimizer."""

    rate, steps = 1e-4, 500

    def prepare(self, folder: Path) -> None:
        self.batch = torch.randn(64, 1000), torch.randn(64, 10)

    def model(self) -> nn.Module:
        return _stack([1000, 100, 10], nn.ReLU)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets, reduction="sum")


class Quartic(Script):
    """pytorch/examples, regression."""

    rate, steps, rows = 0.1, 500, 32

    def prepare(self, folder: Path) -> None:
        self.weights, self.bias = 5 * torch.randn(4, 1), 5 * torch.randn(1)

    def draw(self, rows: int) -> Batch:
        powers = torch.randn(rows, 1) ** torch.arange(1, 5)
        return powers, powers @ self.weights + self.bias

    def model(self) -> nn.Module:
        return nn.Linear(4, 1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.smooth_l1_loss(outputs, targets)

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, rate)


class Cubic(TwoLayers):
    """pytorch/tutorials, the polynomial that is fitted to a sine with an optimizer."""

    rate, steps = 1e-3, 2000

    def prepare(self, folder: Path) -> None:
        x = torch.linspace(-math.pi, math.pi, 2000)[:, None]
        self.batch = x ** torch.arange(1, 4), x.sin()

    def model(self) -> nn.Module:
        return nn.Linear(3, 1)

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, rate)


class Oscillator(FullBatch, OwnLoss):
    """benmoseley/harmonic-oscillator-pinn."""

    rate, steps = 1e-4, 2000

    def prepare(self, folder: Path) -> None:
        times, frequency = torch.linspace(0, 1, 500)[:200:20], math.sqrt(20**2 - 2**2)
        phase = math.atan(-2 / frequency)
        heights = (-2 * times).exp() * (phase + frequency * times).cos() / math.cos(phase)
        points = torch.stack([times, heights], 1)
        self.batch = points, points

    def model(self) -> nn.Module:
        return models.Oscillator(_stack([1, 32, 32, 32, 1], nn.Tanh))


class Siren(FullBatch):
    """vsitzmann/siren, which fits an image. Here that is scikit-learn's flower, at 32 × 32."""

    rate, steps = 1e-4, 150

    def prepare(self, folder: Path) -> None:
        from sklearn.datasets import load_sample_image

        grey = torch.tensor(load_sample_image("flower.jpg")).float().mean(2)
        pixels = functional.adaptive_avg_pool2d(grey[None], 32).reshape(-1, 1) / 127.5 - 1
        side = torch.linspace(-1, 1, 32)
        self.batch = torch.cartesian_prod(side, side), pixels

    def model(self) -> nn.Module:
        network = _stack([2, 256, 256, 256, 256, 1], models.Sine)
        for layer in network[::2]:
            reach = 1 / 2 if layer is network[0] else math.sqrt(6 / 256) / 30
            nn.init.uniform_(layer.weight, -reach, reach)
        return network


class NoisySine(FullBatch):
    """hardmaru/pytorch_notebooks, the regression that leads up to the mixture density network."""

    rate, steps = 0.01, 3000

    def prepare(self, folder: Path) -> None:
        x = 21 * torch.rand(1000, 1) - 10.5
        self.batch = x, 7 * (0.75 * x).sin() + 0.5 * x + torch.randn_like(x)

    def model(self) -> nn.Module:
        return _stack([1, 20, 1], nn.Tanh)

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, rate)


class MixtureDensity(FullBatch):
    """hardmaru/pytorch_notebooks, the mixture density network."""

    rate, steps = 1e-3, 2000

    def prepare(self, folder: Path) -> None:
        x, y = NoisySine(folder).batch
        self.batch = y, x

    def model(self) -> nn.Module:
        return _stack([1, 20, 15], nn.Tanh)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        shares, log_widths, means = outputs.chunk(3, 1)
        exponents = ((targets - means) / log_widths.exp()).square() / 2 + log_widths
        return math.log(2 * math.pi) / 2 - (shares.log_softmax(1) - exponents).logsumexp(1).mean()


class FlowMatching(Script):
    """facebookresearch/flow_matching, the standalone example."""

    rate, steps, rows = 0.01, 1000, 256

    def draw(self, rows: int) -> Batch:
        start, end, time = torch.randn(rows, 2), _moons(rows, 0.15), torch.rand(rows, 1)
        return torch.cat([time, start.lerp(end, time)], 1), end - start

    def model(self) -> nn.Module:
        return _stack([3, 64, 64, 64, 2], nn.ELU)


class RealNvp(OwnLoss):
    """senya-ashukha/real-nvp-pytorch."""

    rate, steps, rows = 1e-4, 150, 100

    def draw(self, rows: int) -> Batch:
        points = _moons(rows, 0.05)
        return points, points

    def model(self) -> nn.Module:
        return models.Couplings(lambda: _stack([2, 256, 256, 2], nn.LeakyReLU))


class WordMlp(Rows):
    """karpathy/makemore, with --type mlp."""

    rate, steps, rows, length = 5e-4, 500, 32, 12

    def prepare(self, folder: Path) -> None:
        found = {word.lower() for words in corpus.load(folder).train for word, _ in words}
        words = sorted(w for w in found if w.isascii() and w.isalpha() and len(w) < self.length)
        inputs = torch.zeros(len(words), self.length, dtype=torch.long)
        targets = torch.full_like(inputs, PADDING)
        for row, word in zip(torch.randperm(len(words)), words):
            letters = [ord(letter) - ord("a") + 1 for letter in word]
            inputs[row, : len(word) + 1] = torch.tensor([0, *letters])
            targets[row, : len(word) + 1] = torch.tensor([*letters, 0])
        self.table = inputs, targets

    def model(self) -> nn.Module:
        context = models.Context(27, self.length, 64)
        return nn.Sequential(context, _stack([64 * self.length, 64, 27], nn.Tanh))

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, rate, (0.9, 0.99))


class WordTransformer(WordMlp):
    """karpathy/makemore, with its default transformer."""

    steps = 200

    def model(self) -> nn.Module:
        return models.Gpt(27, self.length, width=64, layers=4, heads=4, dropout=0.0)


class Sorting(Rows):
    """karpathy/minGPT, the demo that sorts six digits."""

    rate, steps, rows, max_norm = 5e-4, 200, 64, 1.0

    def prepare(self, folder: Path) -> None:
        numbers = torch.cartesian_prod(*[torch.arange(3)] * 6)[torch.randperm(3**6)]
        both = torch.cat([numbers, numbers.sort(1).values], 1)
        self.table = both[:, :-1], both[:, 1:].index_fill(1, torch.arange(5), PADDING)

    def model(self) -> nn.Module:
        model = models.Gpt(3, 11, width=48, layers=3, heads=3, dropout=0.1)
        for name, weights in model.named_parameters():
            if weights.dim() == 2:
                ends_a_branch = "out_proj" in name or "linear2" in name
                nn.init.normal_(weights, std=0.02 / math.sqrt(6) if ends_a_branch else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weights)
        return model

    def optimizer(self, parameters: List[Tensor], rate: float) -> torch.optim.Optimizer:
        matrices = [p for p in parameters if p.dim() == 2 and min(p.shape) >= 48]
        rest = [p for p in parameters if p.dim() < 2 or min(p.shape) < 48]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
        return torch.optim.AdamW(groups, rate, (0.9, 0.95))


def digits(side: int) -> Tuple[Tensor, Tensor]:
    """Returns the UCI digits in a fixed random order, enlarged, with pixels from 0 to 1."""
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    small = images[order].float().view(-1, 1, 8, 8) / 16
    return functional.interpolate(small, side, mode="bilinear"), labels[order]


def _moons(rows: int, noise: float) -> Tensor:
    angles, is_lower = math.pi * torch.rand(rows), torch.rand(rows, 1) < 0.5
    upper = torch.stack([angles.cos(), angles.sin()], 1)
    points = torch.where(is_lower, torch.tensor([1, 0.5]) - upper, upper)
    return points + noise * torch.randn_like(points)


def _stack(widths: List[int], between: Callable[[], nn.Module]) -> nn.Sequential:
    """Returns linear layers of these widths, with an activation between each two."""
    layers: List[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [nn.Linear(inputs, outputs), between()]
    return nn.Sequential(*layers[:-1])
