"""Nothing of ours stays behind, and nothing private is written down or repeated."""

import json
import math
import weakref

import pytest
import torch

import allennlp_clip
from allennlp_clip import Pipeline, attach
from tests.conformance.plan import our_warnings
from tests.support.logs import write_log


def test_a_pipeline_keeps_only_the_ids_of_a_batch(tmp_path):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pipeline = attach("auto", model, optimizer, log_dir=tmp_path)
    batch = {"x": torch.full((2, 3), math.nan), "id": torch.tensor([7, 9])}
    inputs, loss = weakref.ref(batch["x"]), model(batch["x"]).sum()
    pipeline.observe(loss, batch)
    loss.backward()
    del batch, loss
    assert inputs() is None
    optimizer.step()
    pipeline.close()
    (examples,) = tmp_path.glob("*examples*")
    assert json.loads(examples.read_text())["ids"] == [7, 9]


def fit(folder, module, batches, **settings):
    import lightning.pytorch as pl

    from allennlp_clip.frameworks.lightning import GradientClipping

    callbacks = [GradientClipping({"type": "auto"}, folder)]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    pl.Trainer(max_epochs=1, callbacks=callbacks, **quiet, **settings).fit(module, batches)


def lightning_module(**hyperparameters):
    pl = pytest.importorskip("lightning.pytorch")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen, self.most_alive = torch.nn.Linear(3, 1), [], 0
            self.save_hyperparameters(
                hyperparameters, logger=hyperparameters.get("is_logged", True)
            )

        def training_step(self, batch, index):
            self.seen.append(weakref.ref(batch))
            self.most_alive = max(self.most_alive, sum(ref() is not None for ref in self.seen))
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module()


@pytest.mark.slow
def test_lightning_frees_its_accumulated_batches(tmp_path):
    module = lightning_module()
    fit(tmp_path, module, (torch.ones(2, 3) for _ in range(32)), accumulate_grad_batches=32)
    assert module.most_alive <= 2


@pytest.mark.slow
@pytest.mark.parametrize("is_logged", [True, False])
def test_lightning_writes_no_secret_and_nothing_that_is_not_for_loggers(tmp_path, is_logged):
    private = {"api_key": "hunter2", "store": {"url": "s3://me:hunter2@bucket/data"}}
    fit(
        tmp_path,
        lightning_module(is_logged=is_logged, width=5, **private),
        iter(torch.ones(1, 2, 3)),
    )
    written = (tmp_path / "gradient_clipping_summary.json").read_text()
    assert "hunter2" not in written and ("width" in written) == is_logged


ERRORS = [
    "cannot reach https://me:hunter2@example.org/data",
    "cannot reach postgres://me:p@ss/hunter2@example.org/data",
    "403 for https://example.org/data?X-Amz-Signature=hunter2&part=1",
    "example.org refused {'Authorization': 'Bearer hunter2'}",
    "example.org refused host=db password=hunter2",
]


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_is_repeated_without_its_secret(tmp_path, error):
    lines = [f"step {step} loss {1 / step:.3f}" for step in range(1, 40)]
    console = tmp_path / "console.log"
    console.write_text(
        "\n".join([*lines, "Traceback (most recent call last):", f"OSError: {error}"])
    )
    Pipeline("auto", run := write_log(tmp_path / "run", [1.0] * 40)).close(OSError(error))
    assert all("hunter2" not in path.read_text() for path in run.iterdir())
    for source in (console, run):
        text = str(allennlp_clip.report(source))
        assert "example.org" in text and "hunter2" not in text


def test_a_sweep_shows_no_secret_setting(tmp_path):
    for number in (1, 2):
        run = write_log(tmp_path / str(number), [1.0] * 40)
        settings = {
            "width": number,
            "hfToken": f"hunter{number}",
        }  # As an earlier release wrote it.
        (run / "gradient_clipping_summary.json").write_text(json.dumps({"settings": settings}))
    text = str(allennlp_clip.report([tmp_path / "1", tmp_path / "2"]))
    assert "width" in text and "hunter" not in text


def test_escape_codes_in_a_name_are_shown_as_text():
    model = torch.nn.Sequential()
    model.add_module("\x1b[2Jlayer", torch.nn.Linear(3, 1))
    model[0].weight.data[0, 0] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    attach("auto", model, optimizer)
    with our_warnings() as warnings:
        for _ in range(2):
            model(torch.ones(2, 3)).square().sum().backward()
            optimizer.step()
    assert "the module '\\x1b[2Jlayer'" in warnings[-1] and "\x1b" not in "".join(warnings)
