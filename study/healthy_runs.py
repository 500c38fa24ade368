"""Runs that are well, though their loss rises or swings."""

import copy
import math
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from study import problems, recipe_problems
from study.trial import Trial


def _mlp(inputs: int, outputs: int, width: int = 32) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width)
    return nn.Sequential(*layers, nn.LeakyReLU(0.2), nn.Linear(width, outputs))


def _gan(
    trial: Trial, real: Callable, critic_loss: Callable, maker_loss: Callable, lead: float = 1
) -> None:
    """Scored by the energy distance to the data. The critic learns `lead` times as fast."""
    maker, critic = _mlp(4, 2), _mlp(2, 1)
    make, judge = (
        trial.stepper(each, torch.optim.Adam(each.parameters(), rate, (0.5, 0.999)))
        for each, rate in [(maker, 0.002 / lead**0.5), (critic, 0.002 * lead**0.5)]
    )

    def distance() -> Tensor:
        a, b = maker(torch.randn(1000, 4)), real(1000)
        return 2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean()

    trial.scored_by(lambda: -distance())
    for _ in range(600):
        judge(critic_loss(critic(real(128)), critic(maker(torch.randn(128, 4)).detach())).mean())
        make(maker_loss(critic(maker(torch.randn(128, 4)))).mean())


def _ring(count: int) -> Tensor:
    angles = torch.randint(8, (count,)) * math.pi / 4
    return 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(count, 2)


def _curve(count: int) -> Tensor:
    x = 4 * torch.rand(count) - 1
    return torch.stack([x, 2 + (2 * x).sin()], 1) + 0.1 * torch.randn(count, 2)


def _logistic(real: Tensor, made: Tensor) -> Tensor:
    return functional.softplus(-real) + functional.softplus(made)


def gan(trial: Trial) -> None:
    _gan(trial, _ring, _logistic, lambda made: functional.softplus(-made))


def gan_with_a_strong_critic(trial: Trial) -> None:
    _gan(trial, _ring, _logistic, lambda made: functional.softplus(-made), lead=4)


def least_squares_gan(trial: Trial) -> None:
    _gan(trial, _curve, lambda real, made: (real - 1) ** 2 + made**2, lambda x: (x - 1) ** 2)


def hinge_gan(trial: Trial) -> None:
    _gan(trial, _curve, lambda real, made: (1 - real).relu() + (1 + made).relu(), lambda x: -x)


def _episodes(policy: Callable, count: int, length: int = 16) -> tuple:
    """A point is pushed left or right, and earns more the nearer it is to a goal."""
    state, states, actions, rewards = torch.randn(count, 2) * torch.tensor([2, 0.3]), [], [], []
    for _ in range(length):
        with torch.no_grad():
            action = policy(state)
        states.append(state)
        speed = 0.7 * state[:, 1] + 0.3 * (action - 1)
        state = torch.stack([state[:, 0] + speed, speed], 1)
        actions.append(action)
        rewards.append(3 * (-((state[:, 0] - 2) ** 2)).exp())
    return torch.stack([*states, state]), torch.stack(actions), torch.stack(rewards)


def _actor_critic(trial: Trial, rounds: int, passes: int, value_weight: float) -> None:
    model = _mlp(2, 4)
    step = trial.stepper(model, torch.optim.Adam(model.parameters(), 0.003))

    def policy(state: Tensor) -> Tensor:
        return model(state)[:, :3].softmax(1).nan_to_num(1).multinomial(1)[:, 0]

    trial.scored_by(lambda: _episodes(policy, 2000)[2].mean())
    for _ in range(rounds):
        states, actions, rewards = _episodes(policy, 32)
        returns, old = rewards.flip(0).cumsum(0).flip(0) / 4, None
        for _ in range(passes):
            outputs = model(states[:-1])
            chosen = outputs[..., :3].log_softmax(2).gather(2, actions[..., None])[..., 0]
            errors, old = returns - outputs[..., 3], chosen.detach() if old is None else old
            ratio, gains = (chosen - old).exp(), errors.detach() / errors.detach().std()
            surrogate = torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains)
            step(value_weight * errors.square().mean() - surrogate.mean())


def ppo(trial: Trial) -> None:
    _actor_critic(trial, rounds=100, passes=4, value_weight=0.5)


def advantage_actor_critic(trial: Trial) -> None:
    _actor_critic(trial, rounds=300, passes=1, value_weight=0.1)


def _q_learning(trial: Trial, error: Callable, copy_every: int) -> None:
    model = _mlp(2, 3)
    step, target = trial.stepper(model, torch.optim.Adam(model.parameters(), 0.003)), model
    trial.scored_by(lambda: _episodes(lambda state: model(state).argmax(1), 2000)[2].mean())
    states, actions, rewards = _episodes(lambda state: torch.randint(3, (len(state),)), 500)
    for i in range(600):
        target = copy.deepcopy(model) if i % copy_every == 0 else target
        at, which = torch.randint(16, (128,)), torch.randint(500, (128,))
        wanted = rewards[at, which] + 0.9 * target(states[at + 1, which]).amax(1).detach()
        step(error(model(states[at, which]).gather(1, actions[at, which, None])[:, 0], wanted))


def q_learning(trial: Trial) -> None:
    _q_learning(trial, functional.mse_loss, 50)


def q_learning_with_huber(trial: Trial) -> None:
    _q_learning(trial, functional.huber_loss, 20)


def noise_curriculum(trial: Trial) -> None:
    problem, model, turns = trial.supervised(
        recipe_problems.Perceptron, "Adam", lambda _: 3e-3, 600
    )
    for i, x, y, step in turns:
        step(problem.loss(model(x + 0.25 * (i // 200) * torch.randn_like(x)), y))


def class_curriculum(trial: Trial) -> None:
    kind = recipe_problems.Convolutions
    problem, model, turns = trial.supervised(kind, "SGD", lambda _: 0.03, 600, momentum=0.9)
    for i, x, y, step in turns:
        known = y < 4 + 3 * (i // 150)
        step(problem.loss(model(x[known]), y[known]))


def alternating_data(trial: Trial) -> None:
    """The digits take turns with their mirror images."""
    problem, model, turns = trial.supervised(
        recipe_problems.Perceptron, "Adam", lambda _: 3e-3, 800
    )
    ((x, y),) = problem.validation
    trial.scored_by(lambda: -problem.loss(model(torch.cat([x, x.flip(1)])), torch.cat([y, y])))
    for i, x, y, step in turns:
        step(problem.loss(model(x.flip(1) if i // 50 % 2 else x), y))


def alternating_regions(trial: Trial) -> None:
    """The two halves of a surface take turns."""
    problem, model, turns = trial.supervised(recipe_problems.Field, "Adam", lambda _: 5e-3, 900)
    for i, x, y, step in turns:
        own = (x[:, 0] > 0) == (i // 40 % 2) if i < 700 else slice(None)
        step(problem.loss(model(x[own]), y[own]))


def cosine_restarts(trial: Trial) -> None:
    def rate(step: int) -> float:
        return 0.01 * (1 + math.cos(math.pi * ((step - 1) % 150) / 150))

    problem, model, turns = trial.supervised(problems.Digits, "AdamW", rate, 600)
    for _, x, y, step in turns:
        step(problem.loss(model(x), y))


def cyclical_rate(trial: Trial) -> None:
    def rate(step: int) -> float:
        return 0.001 + 0.06 * (1 - abs(step % 200 / 100 - 1))

    kind = recipe_problems.ZeroBranches
    problem, model, turns = trial.supervised(kind, "Adam", rate, 600)
    for _, x, y, step in turns:
        step(problem.loss(model(x), y))


def ramped_penalty(trial: Trial) -> None:
    problem, model, turns = trial.supervised(recipe_problems.Denoiser, "Adam", lambda _: 3e-3, 600)
    for i, x, y, step in turns:
        sparsity = (model[:2](x) + 1).mean()
        step(problem.loss(model(x), y) + 0.5 * min(1, max(0, i - 150) / 300) * sparsity)


def a_new_term(trial: Trial) -> None:
    """From step 250 on, the outputs must also bear noise in the input."""
    problem, model, turns = trial.supervised(
        recipe_problems.Perceptron, "Adam", lambda _: 3e-3, 600
    )
    for i, x, y, step in turns:
        noisy = problem.loss(model(x + 0.4 * torch.randn_like(x)), y)
        step(problem.loss(model(x), y) + 20 * (i >= 250) * noisy)


def growing_attacks(trial: Trial) -> None:
    kind = recipe_problems.Convolutions
    problem, model, turns = trial.supervised(kind, "Adam", lambda _: 5e-3, 500)
    for i, x, y, step in turns:
        (slope,) = torch.autograd.grad(problem.loss(model(x.requires_grad_()), y), x)
        step(problem.loss(model(x.detach() + 0.2 * max(0, i - 100) / 400 * slope.sign()), y))


CHOOSING = [
    *(gan, gan_with_a_strong_critic, least_squares_gan, ppo, q_learning),
    *(noise_curriculum, alternating_data, cosine_restarts, ramped_penalty),
]
HELD_OUT = [
    *(hinge_gan, advantage_actor_critic, q_learning_with_huber, class_curriculum),
    *(alternating_regions, cyclical_rate, a_new_term, growing_attacks),
]
