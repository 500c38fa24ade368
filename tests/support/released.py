"""
Programs written against the release `cb47054`, which wrote `tests/fixtures/format_2` with them.

Each trains in the folder that it is given, saves a checkpoint after step 3, and returns the final
weights. With `resume`, it goes on from that checkpoint. They use documented names only.
"""

import torch

from tests.support import oracle
from tests.support.oracle import BLOCKS, LR, Net

RULE = "skip"
DATA = oracle.rows(nan=2)


def plain(folder, resume):
    from allennlp_clip import attach
    from tests.frameworks.test_plain import loop

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    clipping = attach(BLOCKS[RULE], model, optimizer, log_dir=folder)
    if resume:
        for part, state in zip((model, optimizer), torch.load(folder / "checkpoint.pt")):
            part.load_state_dict(state)
    else:
        loop(model, optimizer, clipping, [each[:3] for each in DATA])
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")
    loop(model, optimizer, clipping, [each[3:] for each in DATA])
    clipping.close()
    return list(model.parameters())


def lightning(folder, resume):
    from allennlp_clip.frameworks.lightning import GradientClipping
    from tests.frameworks.test_lightning import Module, new_trainer

    for epochs in [2] if resume else [1, 2]:
        callback = GradientClipping(BLOCKS[RULE], folder, lambda b: map(str, b[1].tolist()))
        quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": folder}
        trainer = new_trainer(
            folder, BLOCKS[RULE], max_epochs=epochs, callbacks=[callback], **quiet
        )
        module = Module()
        trainer.fit(module, ckpt_path=folder / "saved.ckpt" if epochs == 2 else None)
        if epochs == 1:
            trainer.save_checkpoint(folder / "saved.ckpt")
    return list(module.parameters())


def huggingface(folder, resume):
    from allennlp_clip.frameworks.huggingface import attach
    from tests.frameworks.test_huggingface import new_trainer

    trainer = new_trainer(folder)
    attach(BLOCKS[RULE], trainer, describe_batch=lambda batch: map(str, batch["weight"].tolist()))
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    return list(trainer.model.parameters())


def deepspeed(folder, resume):
    """On each of two ranks."""
    from allennlp_clip.frameworks.deepspeed import attach
    from tests.frameworks.test_deepspeed import new_engine, run, weights_of
    from tests.support.engines import zero_config

    engine = new_engine(zero_config(2))
    clipping = attach(BLOCKS[RULE], engine, folder)
    if resume:
        engine.load_checkpoint(folder)
    else:
        run(engine, [each[:3] for each in DATA])
        engine.save_checkpoint(folder)
    clipping.observe(batch=["a spike"])
    run(engine, [each[3:] for each in DATA])
    clipping.close()
    return weights_of(engine)
