"""The ways in which people print a loss and a score."""

import pytest

from tests.reporting.test_nothing_is_dropped import saved
from tests.reporting.test_readers import read

EPOCHS = [1, 2, 3, 4]
LOSSES = [2.5, 1.5, 1.25, 1.125]
VALIDATION_LOSSES = [2.75, 1.75, 1.625, 1.5]
CORRECT = [25, 50, 70, 75]


def read_form(folder, form):
    values = zip(EPOCHS, LOSSES, VALIDATION_LOSSES, CORRECT)
    lines = [form.format(n=n, loss=loss, val=val, correct=k) for n, loss, val, k in values]
    return read(saved(folder, lines))


@pytest.mark.parametrize(
    "form",
    [
        "Epoch: {n} | Train Loss: {loss} | Dev Loss: {val}",
        "epoch {n} loss {loss}\ndev loss {val}",
        "Loss after epoch {n}: {loss}\nLoss on the validation set: {val}",
        "Average loss at step {n}: {loss}\nValidation loss after {n} steps: {val}",
        "Training loss (for one batch) at step {n}: {loss}\nTest loss for step {n} is {val}",
        "Cost after iteration {n}: {loss}\nBest loss at step 1: 0.5\nval loss {val}",
        "Epoch {n}, avg loss so far is {loss}\nEpoch {n}, the val loss was {val}",
        "Epoch {n} Loss (train): {loss} Loss (val): {val}",
        "Epoch #{n} -- training loss -> {loss}, validation loss => {val}",
        "epoch：{n}，loss：{loss}，val_loss：{val}",
        "epoch {n} loss: tf.Tensor({loss}, shape=(), dtype=float32) val_loss: {val}",
        "Epoch={n} TrainLoss={loss} ValLoss={val}",
        "epoch\xa0{n}\xa0loss\xa0{loss}\xa0val\xa0loss\xa0{val}",
        "2022-09-09 22:06:49,396-Epoch {n} -loss {loss} -val_loss {val}",
    ],
)
def test_a_training_loss_and_a_validation_loss(tmp_path, form):
    run = read_form(tmp_path, form)
    assert run.loss.steps.tolist() == EPOCHS and run.unit != "point"
    assert run.loss.values.tolist() == LOSSES
    assert run.validation_loss.series.values.tolist() == VALIDATION_LOSSES


@pytest.mark.parametrize(
    "form, scale",
    [
        ("Test set: Average loss: {val}, Accuracy: {correct}/100 ({correct}%)", 100),
        ("Accuracy of the network on the 100 test images: {correct} %", 1),
        ("Dev F1-macro: {correct}", 1),
        ("ValAcc={correct}", 1),
    ],
)
def test_a_validation_score(tmp_path, form, scale):
    run = read_form(tmp_path, "epoch {n} loss {loss}\n" + form)
    assert run.score.higher_is_better
    assert run.score.series.values.tolist() == [correct / scale for correct in CORRECT]


def test_the_error_is_found_past_a_frame_that_loguru_has_marked(tmp_path):
    frames = ['> File "a.py", line 1, in f', "    main()", "KeyError: 'label'"]
    lines = ["step 1 loss 2", "step 2 loss 1", "Traceback (most recent call last):", *frames]
    assert read(saved(tmp_path, lines)).error == "KeyError: 'label'"


@pytest.mark.parametrize(
    "form",
    ["step {k}/{total} - loss: {loss}", "Loss: {loss} | Acc: 50% ({k}/{seen})"],
    ids=["a bar", "a running count"],
)
def test_a_validation_that_only_its_bar_tells_from_training(tmp_path, form):
    lines = []
    for n, loss, val in zip(EPOCHS, LOSSES, VALIDATION_LOSSES):
        lines.append(f"Epoch {n}/4")
        for total, value in ((30, loss), (8, val)):
            lines += [
                form.format(k=k, total=total, seen=2 * k, loss=value) for k in range(1, total)
            ]
    run = read(saved(tmp_path, lines))
    assert run.loss.values.tolist() == [loss for loss in LOSSES for _ in range(29)]
    assert run.validation_loss.series.values.tolist() == VALIDATION_LOSSES


def test_a_bar_may_have_another_total_in_each_epoch(tmp_path):
    run = read_form(tmp_path, "Epoch {n}/4\n1/{correct} - loss: 3\n9/{correct} - loss: {loss}")
    assert run.loss.values.tolist()[1::2] == LOSSES and run.validation_loss is None


def test_a_value_loss_is_not_the_loss(tmp_path):
    assert read_form(tmp_path, "epoch {n} value loss {val} loss {loss}").loss.values[0] == LOSSES[0]


def test_the_loss_or_the_accuracy_of_a_part_is_another_metric(tmp_path):
    parts = "Loss of the decoder: 9\nTest accuracy of cat: 1"
    run = read_form(tmp_path, "epoch {n} loss {loss}\nTest accuracy: {correct}\n" + parts)
    assert run.loss.values.tolist() == LOSSES and run.score.series.values.tolist() == CORRECT


def test_a_longer_bar_is_never_taken_for_validation(tmp_path):
    form = "1/30 loss {loss}\n30/30 loss {loss}\nEpoch {n} is over\n8/8 loss {val}"
    run = read_form(tmp_path, form)
    assert run.validation_loss is None and set(LOSSES) <= set(run.loss.values)
