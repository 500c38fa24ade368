"""Plain torch's engines. Each trains a case on this rank, and returns the weights that it has."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

from allennlp_clip import Stages, attach
from tests.conformance.engines.cases import whole_weights
from tests.support.oracle import Net


def one_process(case, folder):
    """The reference, in float64."""
    model = Net().double()
    return _loop(case, folder, model, case.batches(), lambda batch: _backward(model, batch))


def ddp(case, folder):
    model = nn.parallel.DistributedDataParallel(Net())
    _replicas(case, folder, model, dist.get_rank(), 2)
    return whole_weights(model.module.named_parameters())


def fsdp2(case, folder):
    return _replicas(case, folder, _sharded(Net(), _mesh(dp=2)), dist.get_rank(), 2)


def fsdp2_with_tensor_parallelism(case, folder):
    from torch.distributed.tensor import parallel

    mesh, plan = _mesh(dp=2, tp=2), {"first": parallel.ColwiseParallel(output_layouts=_whole())}
    model = parallel.parallelize_module(Net(), mesh["tp"], plan)
    return _replicas(case, folder, _sharded(model, mesh["dp"]), mesh["dp"].get_local_rank(), 2)


def stages(case, folder):
    return _pipelined(case, folder, _mesh(pp=2, dp=1), lambda part, mesh: part)


def stages_with_ddp(case, folder):
    def replicated(part, mesh):
        return nn.parallel.DistributedDataParallel(part, process_group=mesh.get_group())

    return _pipelined(case, folder, _mesh(pp=2, dp=2), replicated)


def stages_with_fsdp2(case, folder):
    return _pipelined(case, folder, _mesh(pp=2, dp=2), _sharded)


def stage_of(net, index):
    """The oracle's network in two parts, whose parameters keep their names."""
    parts = OrderedDict(first=net.first, tanh=nn.Tanh()), OrderedDict(second=net.second)
    return nn.Sequential(parts[index])


def _pipelined(case, folder, mesh, wrap):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def loss_of(output, target):
        return (target[:, 1] * (output[:, 0] - target[:, 0]).square()).mean()

    def backward(batch):
        (x, weight), losses = batch, []
        if index == 0:
            schedule.step(x)
            return None
        schedule.step(target=torch.stack([x[:, 0], weight], 1), losses=losses)
        return torch.stack(losses).mean()

    index, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    part = stage_of(Net(), index)
    model, batches = wrap(part, mesh["dp"]), case.batches(mesh["dp"].get_local_rank(), mesh.size(1))
    rows = len(batches[0][0]) // 2
    shapes = [torch.ones(rows, width, requires_grad=width != 3) for width in (3, 5, 1)]
    stage = PipelineStage(
        model, index, 2, torch.device("cpu"), *shapes[index : index + 2], group=group
    )
    schedule = ScheduleGPipe(stage, 2, loss_of)
    _loop(case, folder, model, batches, backward, Stages(group))
    return whole_weights(part.named_parameters())


def _replicas(case, folder, model, replica, replicas):
    batches = case.batches(replica, replicas)
    return _loop(case, folder, model, batches, lambda batch: _backward(model, batch))


def _backward(model, batch):
    loss = model(*batch)
    loss.backward()
    return loss


def _loop(case, folder, model, batches, backward, process_group=None):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    def state():
        weights, moments = states.get_state_dict(model, optimizer, options=by_name)
        return {"model": weights, "optimizer": moments}

    optimizer = case.new_optimizer(model.parameters())
    by_name = states.StateDictOptions(flatten_optimizer_state_dict=process_group is not None)
    clipping = attach(case.block, model, optimizer, log_dir=folder, process_group=process_group)
    if case.resume:
        dcp.load(saved := state(), checkpoint_id=folder / "checkpoint")
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        states.set_state_dict(model, optimizer, **parts, options=by_name)
    for step in range(case.first_step, case.steps + 1):
        clipping.observe(backward(batches[step - 1]))
        optimizer.step()
        optimizer.zero_grad()
        if step == case.save_at:
            dcp.save(state(), checkpoint_id=folder / "checkpoint")
    clipping.close()
    return whole_weights(model.named_parameters())


def _mesh(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _whole():
    from torch.distributed.tensor import Replicate

    return Replicate()


def _sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)
