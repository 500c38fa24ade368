"""Sound set-ups that look like mistakes. No check may fail on any of them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from allennlp_clip import attach
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.checks import failed_checks
from tests.support.processes import on_ranks

STEPS = range(60)


def network(inputs=8, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Dropout(0.1), nn.Tanh(), nn.Linear(64, outputs))


def error(forward, dtype=torch.float32):
    x = torch.randn(16, 8, dtype=dtype)
    return (forward(x)[:, 0] - x.sum(1)).square().mean()


def attached(model, parameters=None, kind=torch.optim.AdamW, rate=1e-3):
    optimizer = kind(model.parameters() if parameters is None else parameters, rate)
    return optimizer, attach("auto", model, optimizer)


def train(model, optimizer, forward=None, after=lambda step: None, dtype=torch.float32):
    for step in STEPS:
        optimizer.zero_grad()
        error(forward or model, dtype).backward()
        optimizer.step()
        after(step)


def gan(critic_has_a_block, maker_starts_at):
    both = nn.ModuleDict({"maker": network(8, 8), "critic": network()})
    for_maker, maker_block = attached(both, both["maker"].parameters())
    for_critic = torch.optim.Adam(both["critic"].parameters())
    critic_block = attach("auto", both, for_critic) if critic_has_a_block else None
    for step in STEPS:
        for_critic.zero_grad()
        for x, sign in [(torch.randn(16, 8), -1), (both["maker"](torch.randn(16, 8)), 1)]:
            loss = nn.functional.softplus(sign * both["critic"](x)).mean()
            loss.backward()
            critic_block and critic_block.observe(loss)
        for_critic.step()
        if step >= maker_starts_at:
            for_maker.zero_grad()
            loss = -both["critic"](both["maker"](torch.randn(16, 8))).mean()
            loss.backward()
            maker_block.observe(loss)
            for_maker.step()


def a_gan_with_two_blocks():
    gan(True, 0)


def a_gan_with_one_block():
    gan(False, 0)


def a_critic_that_trains_alone_at_first():
    gan(True, 40)


def an_adversary_without_a_block_that_has_not_stepped_yet():
    both = nn.Sequential(network(8, 8), network())
    waiting = torch.optim.Adam(both[1].parameters())
    train(both, attached(both, both[0].parameters())[0])
    assert not waiting.state


def a_teacher():
    both = nn.ModuleList([network(), network()])
    optimizer, _ = attached(both, both[0].parameters())
    train(both, optimizer, lambda x: both[0](x) + both[1](x).detach())


def a_moving_average_that_gets_gradients():
    both = nn.ModuleList([network(), network()])

    def average(step):
        for own, slow in zip(both[0].parameters(), both[1].parameters()):
            slow.data.lerp_(own.data, 0.01)

    train(both, attached(both, both[0].parameters())[0], lambda x: both[0](x) + both[1](x), average)


def a_frozen_backbone_that_is_unfrozen_and_added():
    model = network()
    model[0].requires_grad_(False)
    optimizer, _ = attached(model, model[3].parameters())
    train(model, optimizer)
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
    train(model, optimizer)


def frozen_weights_in_the_optimizer():
    model = network()
    model[0].requires_grad_(False)
    train(model, attached(model)[0])


def an_expert_that_runs_only_in_validation():
    experts = nn.ModuleList([network(), network()])

    @torch.no_grad()
    def validate(step):
        return step % 2 or error(experts[1])

    train(experts, attached(experts)[0], experts[0], validate)


def a_pooler_whose_output_is_not_used():
    model = nn.ModuleDict({"body": network(8, 8), "pooler": network(), "head": network()})

    def forward(x):
        hidden = model["body"](x)
        model["pooler"](hidden)
        return model["head"](hidden)

    train(model, attached(model)[0], forward)


def embedding_rows_that_are_seldom_used():
    rows = nn.Embedding(5000, 16).bfloat16()
    nn.init.normal_(rows.weight, std=0.02)
    train(rows, attached(rows)[0], lambda x: rows(torch.randint(5000, (16,))).float())


def accumulation_with_each_way_to_clear():
    model = network()
    optimizer, clipping = attached(model)
    ways = [
        lambda: optimizer.zero_grad(set_to_none=True),
        lambda: optimizer.zero_grad(set_to_none=False),
        lambda: [p.grad.data.zero_() for p in model.parameters()],
    ]
    for step in STEPS:
        for _ in range(3):
            loss = error(model)
            loss.backward()
            clipping.observe(loss)
        for parameter in model.parameters():
            parameter.grad /= 3
        optimizer.step()
        ways[step % 3]()


def sharpness_aware_steps():
    model = network()
    optimizer, clipping = attached(model)
    for _ in STEPS:
        clipping.observe(loss := error(model))
        loss.backward()
        moves = [0.05 * p.grad.sign() for p in model.parameters()]
        for sign in (1, -1):
            for parameter, move in zip(model.parameters(), moves):
                parameter.data.add_(sign * move)
            if sign == 1:
                optimizer.zero_grad()
                clipping.observe(loss := error(model))
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def adversarial_examples_and_a_gradient_penalty():
    model = network()
    optimizer, clipping = attached(model)
    for _ in STEPS:
        x = torch.randn(16, 8, requires_grad=True)
        model.eval()(x).sum().backward()
        optimizer.zero_grad()
        output = model.train()(x + 0.1 * x.grad.sign())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        clipping.observe(loss := output.square().mean() + slope.square().mean())
        loss.backward()
        optimizer.step()


def gradients_that_are_assigned_and_never_cleared():
    model = network()
    optimizer, _ = attached(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in STEPS:
        found = torch.autograd.grad(error(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found):
            parameter.grad.copy_(gradient)
        optimizer.step()


def closures():
    model = network().eval()
    optimizer, _ = attached(model, kind=torch.optim.LBFGS, rate=0.1)
    x = torch.randn(64, 8)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x)[:, 0] - x.prod(1)).square().mean()).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


def master_weights():
    model = network().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer, _ = attached(model, masters, rate=1e-6)
    for _ in STEPS:
        model.zero_grad()
        error(model, torch.bfloat16).backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)


def stochastic_rounding_that_is_patched_onto_adamw():
    model = network().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

    def step():
        for parameter in model.parameters():
            exact = (parameter.float() - 2e-5 * parameter.grad.float().sign()).view(torch.int32)
            rounded = (exact + torch.randint_like(exact, 1 << 16)) & -(1 << 16)
            parameter.data.copy_(rounded.view(torch.float32))

    optimizer.step = step
    attach("auto", model, optimizer)
    before = parameters_to_vector(model.parameters())
    train(model, optimizer, dtype=torch.bfloat16)
    assert not torch.equal(before, parameters_to_vector(model.parameters()))


def bfloat16_with_a_warm_up_and_a_decay_to_zero():
    model = network().bfloat16()
    optimizer, _ = attached(model, rate=5e-3)
    shape = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 25, (60 - i) / 35) ** 3)
    train(model, optimizer, after=lambda step: shape.step(), dtype=torch.bfloat16)


def a_resume_of_a_rate_that_has_decayed():
    model = network()
    optimizer, clipping = attached(model)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=40)
    train(model, optimizer, after=lambda step: plateau.step(1))
    saved = copy.deepcopy(optimizer.state_dict())
    clipping.close()
    optimizer, _ = attached(model)
    optimizer.load_state_dict(saved)
    train(model, optimizer)
    assert optimizer.param_groups[0]["lr"] < 1e-3


def a_model_that_always_trains_in_eval_mode():
    model = network().eval()
    train(model, attached(model)[0])


SOUND = [
    value
    for name, value in list(globals().items())
    if getattr(value, "__module__", "") == __name__ and not value.__code__.co_argcount
]


@pytest.mark.parametrize("loop", SOUND)
def test_no_check_fails(loop):
    torch.manual_seed(0)
    with failed_checks() as failed:
        loop()
    assert not failed.messages


def accumulate_under_ddp(rank):
    torch.manual_seed(rank)
    for options in ({}, {"gradient_as_bucket_view": True}):
        ddp = nn.parallel.DistributedDataParallel(network(), **options)
        optimizer, clipping = attached(ddp)
        with failed_checks() as failed:
            for _ in STEPS:
                with ddp.no_sync():
                    clipping.observe(loss := error(ddp))
                    loss.backward()
                clipping.observe(loss := error(ddp))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=TORCH >= (2, 0))
        assert not failed.messages
    ddp.module.append(nn.Linear(1, 1))  # DDP knows nothing of a layer that comes after it.
    optimizer.add_param_group({"params": ddp.module[-1].parameters()})
    with failed_checks() as failed:
        train(ddp, optimizer)
    assert failed.codes == ["ranks_differ"] and "'4.weight', '4.bias'," in failed.messages[0]


@pytest.mark.slow
def test_replicas_are_sound_until_a_layer_is_added_behind_ddps_back(tmp_path):
    on_ranks(accumulate_under_ddp, tmp_path)
