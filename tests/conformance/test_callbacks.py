"""A user's own callback runs, is saved and is resumed, in every adapter."""

import datetime
import threading
from contextlib import nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from allennlp_clip import Callback, ConfigurationError, DivergenceError, GradientClipper, attach
from tests.conformance import adapters
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import Plan, assert_same
from tests.conformance.test_checkpoints import lasting_garbage
from tests.conformance.test_divergence import FAULT, plan
from tests.support import oracle
from tests.support.docs import register_the_manuals_callback
from tests.support.logs import column

DATA = oracle.rows()


@Callback.register("count")
class Count(Callback):
    def __init__(self, by: int = 1, secret: str = ""):
        self.by, self.state["total"], self.calls = by, 0, []

    def on_start(self, pipeline):
        self.calls.append("start")

    def before_clipping(self, record):
        self.calls.append(f"before {record.step}")

    def before_optimizer_step(self, record):
        self.calls.append("clipped" if record.result.clipped else "kept")

    def after_optimizer_step(self, record):
        self.state["total"] += self.by
        record.log[f"by_{self.by}"] = self.state["total"]

    def on_step_end(self, record):
        self.calls.append("end")

    def on_finish(self, error):
        self.calls.append("finish")


def callbacks_run_in_order_and_resume(adapter, folder):
    callbacks = ["count", {"type": "count", "by": 10, "secret": "hunter2"}]
    run = Plan(
        {"type": "value", "clip_value": 1e-3, "callbacks": callbacks}, DATA, folder, save_at=3
    )
    calls = adapter.train(run).pipeline.clipper.run_settings.callbacks[0].calls
    start = [] if "whole steps" in adapter.lacks else ["start"]
    steps = [call for step in range(1, 7) for call in (f"before {step}", "clipped", "end")]
    assert calls == [*start, *steps, "finish"]
    adapter.train(replace(run, resume=True))
    assert column(folder, "by_1") == [1, 2, 3, 4, 5, 6] and column(folder, "by_10")[-1] == 60
    assert "hunter2" not in (folder / "gradient_clipping.jsonl").read_text()


class SkipsTheLast(Callback):
    def before_clipping(self, record):
        record.skip_step = record.step == 6


@needs("whole steps")
def a_callback_can_skip_a_step(adapter, folder):
    skipping = adapter.train(Plan({"type": "monitor", "callbacks": [SkipsTheLast()]}, DATA, folder))
    assert_same(skipping, adapter.train(Plan(None, [rows[:5] for rows in DATA], folder / "stock")))


test_callbacks = every_adapter([callbacks_run_in_order_and_resume, a_callback_can_skip_a_step])


@pytest.mark.parametrize("action", ["warn", "stop", "rollback"])
def test_the_manuals_callback_sends_the_guards_alarm(tmp_path, monkeypatch, action):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    register_the_manuals_callback()
    monkeypatch.setenv("no_proxy", "*")
    received = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        callbacks = [{"type": "send_alarms", "url": url, "most": 1}]
        block = {"type": "monitor", "on_divergence": action, "callbacks": callbacks}
        with pytest.raises(DivergenceError) if action == "stop" else nullcontext():
            adapters.plain(plan(block, lasting_garbage(), tmp_path))
        server.shutdown()
    assert len(received) == 1 and f"diverged since step {FAULT + 1}" in received[0]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"callbacks": ["cont"]}, r"callbacks\[0\]: 'type' is \"cont\".*Did you mean 'count'"),
        ({"callbacks": ["count", {"by": 2}]}, r"callbacks\[1\]: 'type' is missing"),
        ({"callbacks": [{"type": "count", "bye": 2}]}, "'bye'.*Did you mean 'by'"),
        ({"callbacks": [{"type": "count", "by": "two"}]}, "'by'.*of type int"),
        ({"callbacks": ["torch.nn.Linear"]}, "the name of a Callback"),
        ({"callbacks": {"type": "count"}}, "must be a list of blocks"),
        ({"type": "chain", "clippers": [{"type": "auto", "callbacks": []}]}, "only the outermost"),
    ],
)
def test_a_bad_callback_is_refused_with_the_block(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        GradientClipper.from_config({"type": "auto", **settings})


def test_the_block_comes_back_whole_but_is_shown_without_its_keys_and_a_bare_call_refuses_it():
    block = {"type": "auto", "callbacks": [{"type": "count", "secret": "hunter2"}]}
    clipper = GradientClipper.from_config(block)
    assert clipper.to_config() == block and repr(clipper) == "auto(callbacks=['count'])"
    with pytest.raises(ConfigurationError, match="'callbacks' cannot work under a bare call"):
        clipper(torch.nn.Linear(1, 1).parameters())


def test_a_state_that_cannot_be_saved_is_found_on_the_first_step():
    class Dated(Callback):
        def on_step_end(self, record):
            self.state["when"] = datetime.date(2020, 1, 1)

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    attach({"type": "auto", "callbacks": [Dated()]}, model, optimizer)
    model(torch.ones(1)).backward()
    with pytest.raises(TypeError, match=r"Dated.*'when'.*holds a date"):
        optimizer.step()
