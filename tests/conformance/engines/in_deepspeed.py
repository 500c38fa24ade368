"""DeepSpeed's own engine."""

import torch.distributed as dist

from tests.conformance.engines.cases import whole_weights
from tests.support.engines import start_deepspeed, zero_config
from tests.support.oracle import Net


def zero_3(case, folder):
    from allennlp_clip.frameworks.deepspeed import attach

    deepspeed, model = start_deepspeed(), Net()
    config = zero_config(3, gradient_accumulation_steps=1, gradient_clipping=0)
    optimizer = case.new_optimizer(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    clipping = attach(case.block, engine, folder)
    if case.resume:
        engine.load_checkpoint(folder)
    for batch in case.batches(dist.get_rank(), 2)[case.first_step - 1 :]:
        engine.backward(engine(*batch))
        engine.step()
        if engine.global_steps == case.save_at:
            engine.save_checkpoint(folder)
    clipping.close()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return whole_weights(model.named_parameters())
