"""The models of `scripts` that are more than a stack of layers."""

import math
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class GaussianProcess(nn.Module):
    """A constant mean and a scaled RBF kernel. Returns minus the log likelihood of a point."""

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.length, self.scale, self.noise = (
            nn.Parameter(torch.zeros(())) for _ in range(4)
        )

    def forward(self, points: Tensor) -> Tensor:
        x, y = points
        length, scale, noise = map(functional.softplus, (self.length, self.scale, self.noise))
        kernel = scale * (-((x[:, None] - x) / length).square() / 2).exp()
        covariance = kernel + (noise + 1e-4) * torch.eye(len(x))
        residual = y - self.mean
        fit = residual @ torch.linalg.solve_ex(covariance, residual).result
        return ((fit + covariance.logdet()) / len(x) + math.log(2 * math.pi)) / 2


class Denoiser(nn.Module):
    """A residual MLP on sinusoidal embeddings of two coordinates and the time."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.frequencies = 10_000 ** -torch.linspace(0, 1, width // 2)
        self.first, self.last = nn.Linear(3 * width, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, inputs: Tensor) -> Tensor:
        angles = inputs[..., None] * self.frequencies
        hidden = functional.gelu(self.first(torch.cat([angles.sin(), angles.cos()], 2).flatten(1)))
        for block in self.blocks:
            hidden = hidden + functional.gelu(block(hidden))
        return self.last(hidden)


class LastState(nn.LSTM):
    """Returns the output after the last item of each row."""

    def forward(self, rows: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(rows.transpose(0, 1))[0][-1]


class Vae(nn.Module):
    """Returns minus the evidence lower bound of each image."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, images: Tensor) -> Tensor:
        mean, log_variance = self.encoder(images).chunk(2, 1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        errors = functional.binary_cross_entropy_with_logits(logits, images, reduction="none")
        return errors.sum(1) + (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2


class Oscillator(nn.Module):
    """Returns the error on some points, plus that of a damped oscillator's equation."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @torch.enable_grad()
    def forward(self, points: Tensor) -> Tensor:
        times = torch.linspace(0, 1, 30)[:, None].requires_grad_()
        height = self.network(times)
        (speed,) = torch.autograd.grad(height.sum(), times, create_graph=True)
        (acceleration,) = torch.autograd.grad(speed.sum(), times, create_graph=True)
        physics = (acceleration + 4 * speed + 400 * height).square().mean()
        return functional.mse_loss(self.network(points[:, :1]), points[:, 1:]) + 1e-4 * physics


class Sine(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return (30 * inputs).sin()


class Couplings(nn.Module):
    """Six affine coupling layers in the plane. Returns minus each point's log likelihood."""

    def __init__(self, network: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.scales, self.shifts = (nn.ModuleList(network() for _ in range(6)) for _ in range(2))

    def forward(self, points: Tensor) -> Tensor:
        log_volume, fixed = torch.zeros(len(points)), torch.tensor([0.0, 1.0])
        for scale, shift in zip(self.scales, self.shifts):
            seen, fixed = points * fixed, 1 - fixed
            log_scale = scale(seen).tanh() * fixed
            points = (points - shift(seen) * fixed) / log_scale.exp()
            log_volume = log_volume + log_scale.sum(1)
        return points.square().sum(1) / 2 + math.log(2 * math.pi) + log_volume


class Context(nn.Module):
    """Joins the embeddings of each position's last `length` tokens."""

    def __init__(self, tokens: int, length: int, width: int) -> None:
        super().__init__()
        self.embedding, self.blank, self.length = nn.Embedding(tokens + 1, width), tokens, length

    def forward(self, inputs: Tensor) -> Tensor:
        padded = functional.pad(inputs, (self.length - 1, 0), value=self.blank)
        return self.embedding(padded.unfold(1, self.length, 1)).flatten(2)


class Gpt(nn.Module):
    """A causal transformer with its layer norms first."""

    def __init__(
        self, tokens: int, length: int, width: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(tokens, width), nn.Embedding(length, width)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tokens, bias=False))
        self.mask = torch.full((length, length), -math.inf).triu(1)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.dropout(self.words(inputs) + self.positions.weight)
        for layer in self.layers:
            hidden = layer(hidden, self.mask)
        return self.head(hidden)
