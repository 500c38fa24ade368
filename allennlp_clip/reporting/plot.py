"""Draws a run, or compares several. Training loads this too, so matplotlib is imported late."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, NamedTuple, Sequence, Tuple

import numpy as np

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.series import Series
from allennlp_clip.reporting import sweep
from allennlp_clip.reporting.clipping_findings import limits_norm
from allennlp_clip.reporting.examination import diagnose_run
from allennlp_clip.reporting.layer_findings import courses
from allennlp_clip.reporting.run import Run
from allennlp_clip.reporting.summary import has_failed, summarise_all
from allennlp_clip.reporting.text import printable, short_names
from allennlp_clip.storage.log.files import ReportError
from allennlp_clip.storage.log.reader import LoggedSteps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf")

_BINS = 1000
# From the palette of Okabe and Ito, which readers with colour blindness can tell apart.
_NORM, _CLIPPED, _SKIPPED, _THRESHOLD = "#0072B2", "#E69F00", "#D55E00", "#000000"
_LOSS, _VALIDATION, _GREY = "#009E73", "#CC79A7", "0.55"
_MAX_PARTS = 12
_UNITS = {"step": "Optimizer step", "epoch": "Epoch", "point": "Point in the log"}
_STYLE: Dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "text.usetex": False,
}


def check_target(path: Path) -> None:
    """Refuses a file name whose format cannot be drawn."""
    if path.suffix.lower() not in FORMATS:
        raise ReportError(f"--plot is '{path}', but must end in one of {', '.join(FORMATS)}.")


def save(runs: Sequence[Run], path: Path) -> None:
    """Draws the runs, and writes the plot to `path`."""
    from matplotlib import rc_context

    with rc_context(_STYLE):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draw(runs).savefig(path, dpi=200)
        except OSError as error:
            raise ReportError(f"Cannot write {path}: {error.strerror or error}.") from None


def draw(runs: Sequence[Run]) -> Any:
    """Draws one run as panels that share an axis of steps, or several as a comparison."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure = Figure((7, 5), layout="constrained")
        if len(runs) == 1:
            _draw_run(figure, runs[0])
        else:
            _draw_sweep(figure, runs)
    return figure


def _draw_run(figure: Any, run: Run) -> None:
    """Draws each panel for which the run has values, over one axis of steps."""
    panels = [panel for panel in _PANELS if panel.is_in(run)] or _PANELS[:1]
    heights = [panel.height for panel in panels]
    diagnosis = diagnose_run(run)
    figure.set_size_inches(7, 1.1 + 1.1 * sum(heights))
    column = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    legend: Dict[str, Any] = {}
    for panel, axes in zip(panels, column):
        axes.set_ylabel(panel.label)
        axes.grid(axis="y", color="0.9", lw=0.5)
        panel.draw(axes, run)
        _mark_events(axes, run, diagnosis)
    _label(column, run, diagnosis)
    for axes in column:
        legend.update(zip(*axes.get_legend_handles_labels()[::-1]))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)


def _draw_sweep(figure: Any, runs: Sequence[Run]) -> None:
    """
    Overlays the runs' curves and, where their rates differ, draws the result against the rate.
    """
    summaries = summarise_all(runs)
    found = sweep.results(summaries)
    advice = sweep.advise(summaries)
    figure.set_size_inches(9.5 if advice else 7, 4)
    curves, *rest = figure.subplots(1, 2 if advice else 1, squeeze=False)[0]
    names = [printable(name)[-24:] for name in short_names([run.name for run in runs])]
    lines = []
    smooth = [_smoothed(*_judged(run)) for run in runs]
    for i, (curve, summary) in enumerate(zip(smooth, summaries)):
        style = {"color": f"C{i}", "ls": "-" if summary["trouble_step"] is None else "--"}
        lines += curves.plot(*curve, lw=1.2, **style)
    curves.set(xlabel=_UNITS[runs[0].unit])
    curves.set_ylabel(printable(runs[0].training.name.capitalize()), parse_math=False)
    _fit_axis(curves, [values for _, values in smooth if len(values)])
    for line in lines:  # Or a run that exploded at once would be nowhere in the picture.
        line.set(ydata=np.minimum(line.get_ydata(), curves.get_ylim()[1]), clip_on=False)
    legend = figure.legend(
        lines, [f" {n}" for n in names], loc="outside right upper", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    for axes in rest:
        for i, (summary, value) in enumerate(zip(summaries, found.values)):
            rate = summary["learning_rate_in_force"] or math.nan
            style = {"color": f"C{i}"}
            if value is None or has_failed(summary):
                worst = 0.03 if found.higher_is_better else 0.97
                axes.plot(rate, worst, "x", transform=axes.get_xaxis_transform(), **style)
            else:
                axes.plot(rate, value, "o", **style)
        axes.set(xscale="log", xlabel="Peak learning rate in force (× has failed)", ymargin=0.15)
        axes.set_ylabel(printable(found.name.capitalize()), parse_math=False)


def _judged(run: Run) -> Tuple[np.ndarray, np.ndarray]:
    steps, values = run.training.series
    return steps[values < math.inf], values[values < math.inf].clip(-1e100, 1e100)


def _smoothed(steps: np.ndarray, values: np.ndarray) -> Sequence[np.ndarray]:
    size = max(1, min(len(values) // 30, 20), len(values) // 300)
    start = len(values) % size
    return [np.median(column[start:].reshape(-1, size), axis=1) for column in (steps, values)]


def _fit_axis(axes: "Axes", curves: Sequence[np.ndarray]) -> None:
    """Limits an axis, so that an explosion to 1e30 does not flatten all that led up to it."""
    values = np.concatenate([*curves, []])
    if len(values) and values.min() > 0 and values.max() > 30 * values.min():
        top = min(values.max(), 1000 * min(curve[:3].max() for curve in curves))
        axes.set(yscale="log", ylim=(values.min() / 1.3, 1.3 * top))


def thinned(values: np.ndarray) -> np.ndarray:
    """
    Returns the indices of the highest and the lowest positive value in each stretch of the run.
    """
    kept = np.flatnonzero(values > 0)
    if len(kept) <= 2 * _BINS:
        return kept
    chosen = [kept[0], kept[-1]]
    for stretch in np.split(kept, kept.searchsorted(np.linspace(0, len(values), _BINS + 1)[1:-1])):
        if len(stretch):
            chosen += [stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]]
    return np.unique(chosen)


def _line(axes: "Axes", steps: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Draws one series on a logarithmic axis."""
    values = np.where(values < math.inf, values.astype(float).clip(max=1e100), np.nan)
    kept = thinned(np.where(values > 0, values.clip(min=1e-100), np.nan))
    if len(kept):
        few = {"marker": "." if len(kept) < 50 else None}
        axes.plot(steps[kept], values[kept].clip(min=1e-100), **{"lw": 0.8, **few, **style})


def _draw_loss(axes: "Axes", run: Run) -> None:
    """Draws the training metric, raw and smoothed, with any validation loss."""
    steps, values = _judged(run)
    axes.set_ylabel(printable(run.stand_in.name) if run.stand_in else "Loss", parse_math=False)
    if len(values):
        kept = thinned(values if values.min() > 0 else values - 2 * values.min() + 1)
        axes.plot(steps[kept], values[kept], color=_LOSS, lw=0.5, alpha=0.35)
        few: Dict[str, Any] = {"marker": "." if len(values) < 20 else None}
        axes.plot(*_smoothed(steps, values), color=_LOSS, lw=1.4, label="Training, smoothed", **few)
        _fit_axis(axes, [values])
    style: Dict[str, Any] = {"color": _VALIDATION, "marker": "o", "ms": 3, "lw": 1}
    if run.validation_loss and not run.stand_in:
        steps, values = run.validation_loss.series
        axes.plot(steps, values.clip(-1e100, 1e100), label="Validation", **style)


def _draw_score(axes: "Axes", run: Run) -> None:
    assert run.score is not None
    name, _, (steps, values) = run.score
    values = np.where(values < 1e100, values, np.nan)
    axes.plot(steps, values, color=_VALIDATION, marker="o", ms=3, lw=1, label="Validation")
    axes.set_ylabel(printable(name)[-20:], parse_math=False)


def _draw_norms(axes: "Axes", run: Run) -> None:
    if run.log is None:
        axes.set_yscale("log")
        _line(axes, *run.norm, color=_NORM, lw=0.7, label="Norm")
    else:
        _draw_clipping(axes, run.log)


def _draw_clipping(axes: "Axes", log: LoggedSteps) -> None:
    """Draws the norms and the threshold, and marks the steps that were clipped or skipped."""
    threshold, label, dashes = _threshold(log)
    values = np.concatenate([log.norm, threshold])
    powers = np.log10(values[values > 0]).clip(-100, 100) if (values > 0).any() else np.zeros(1)
    span = max(float(np.ptp(powers)), 1.0)
    limits = 10 ** (powers.min() - 0.08 * span), 10 ** (powers.max() + 0.2 * span)
    axes.set(yscale="log", ylim=limits)
    _line(axes, log.step, log.norm, color=_NORM, lw=0.7, label="Norm")
    _line(
        axes, log.step, threshold, color=_THRESHOLD, ls=dashes, label=label, zorder=4, marker=None
    )
    dots = {"ls": "", "marker": "o", "ms": 2.5, "mew": 0, "zorder": 3}
    _line(
        axes,
        log.step,
        np.where(log.clipped, log.norm, np.nan),
        color=_CLIPPED,
        label="Clipped",
        **dots,
    )
    kept = thinned(log.skipped.astype(float))
    if len(kept):  # These may have no norm, so they go along the top.
        style: Dict[str, Any] = {
            "color": _SKIPPED,
            "ms": 4,
            "transform": axes.get_xaxis_transform(),
        }
        axes.plot(log.step[kept], np.full(len(kept), 0.96), "x", label="Skipped", **style)
    _name_worst_spike(axes, log)


def _draw_rate(axes: "Axes", run: Run) -> None:
    axes.set_yscale("log")
    in_force = run.rate
    _line(axes, *run.rate, color=_GREY, lw=1.2, label="Rate asked for")
    if run.log is not None and (run.log.learning_rate_factor < 1).any():
        in_force = run.log.rate_in_force
        _line(axes, *in_force, color=_THRESHOLD, ls="--", label="Rate in force")
    highest = run.rate.values[run.rate.values < math.inf].max()
    axes.set_ylim(bottom=max(axes.get_ylim()[0], min(highest, np.median(in_force.values)) / 300))


def _draw_update(axes: "Axes", run: Run) -> None:
    log = run.log
    assert log is not None
    axes.set_yscale("log")
    _line(axes, log.step, log.update_ratio, color=_NORM, lw=0.7)
    low, high = np.log10(axes.get_ylim())
    axes.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
    axes.tick_params("y", which="minor", labelleft=False)


def _largest_parts(log: LoggedSteps) -> Dict[str, Series]:
    largest = sorted(log.parts, key=lambda name: -log.parts[name].norm_max)[:_MAX_PARTS]
    parts = {name: dict(part.course) for name, part in log.parts.items() if name in largest}
    return {name: Series.of(part) for name, part in parts.items() if part}


def _heat_map_panel(label: str, rows_of: Callable[[LoggedSteps], Dict[str, Series]]) -> "_Panel":
    def draw(axes: "Axes", run: Any) -> None:
        _heat_map(axes, run, rows_of(run.log))

    return _Panel(label, 1.2, lambda run: bool(run.log and rows_of(run.log)), draw)


def _heat_map(axes: "Axes", run: Run, rows: Dict[str, Series]) -> None:
    """Draws each named series as a row of colours."""
    from matplotlib.colors import LogNorm

    names = list(rows)
    every = np.concatenate([row.values for row in rows.values()])
    low = max(every.min(), 1e-100)
    colours = LogNorm(low, max(2 * low, min(every.max(), 1e4 * np.median(every), 1e100)))
    for row, name in enumerate(names):
        steps, norms = rows[name]
        edges = [steps[0] - 1, *steps[1:], max(run.last_step, steps[-1] + 1)]
        mesh = axes.pcolormesh(
            edges, [row - 0.5, row + 0.5], [norms], norm=colours, rasterized=True
        )
    labelled = range(0, len(names), math.ceil(len(names) / _MAX_PARTS))
    labels = [printable(names[row])[-24:] for row in labelled]
    axes.set_yticks(labelled, labels, fontsize=6, parse_math=False)
    axes.invert_yaxis()
    axes.grid(False)
    axes.figure.colorbar(mesh, ax=axes, pad=0.01, aspect=12).ax.tick_params(labelsize=6)


def _mark_events(axes: "Axes", run: Run, diagnosis: Diagnosis) -> None:
    if diagnosis.has_failed or diagnosis.blames_the_data:
        span = diagnosis.since, (diagnosis.until or run.last_step) + 1
        axes.axvspan(*span, color="0.93", lw=0, zorder=0, label="In trouble")
    if run.error is not None:
        axes.axvline(run.last_step + 1, color=_SKIPPED, lw=1, ls="--", label="Training stopped")
    rollbacks = run.log.rollbacks if run.log else {}
    for step, event in rollbacks.items():
        start = event.get("to_step", step)
        axes.axvspan(start, step, color=_CLIPPED, alpha=0.2, lw=0, label="Rolled back")


def _label(column: Sequence[Any], run: Run, diagnosis: Diagnosis) -> None:
    """Adds the title, the axis of steps and the marks of the checkpoints."""
    from matplotlib.ticker import MaxNLocator

    top, bottom = column[0], column[-1]
    saved = [checkpoint.step for checkpoint in run.checkpoints]
    if saved:
        style = {"color": "0.2", "ms": 4, "transform": top.get_xaxis_transform(), "clip_on": False}
        top.plot(saved, np.zeros(len(saved)), "^", label="Checkpoint", **style)
    name = run.name if len(run.name) <= 40 else f"…{run.name[-39:]}"
    rule = f" ({run.log.rule})" if run.log and run.log.rule else ""
    outcome = f": {diagnosis.code}" if diagnosis.has_failed else ""
    top.set_title(printable(name + rule + outcome), loc="left", parse_math=False)
    bottom.set_xlabel(_UNITS[run.unit])
    bottom.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    bottom.xaxis.set_major_formatter("{x:,.0f}")


def _threshold(log: LoggedSteps) -> Tuple[np.ndarray, str, str]:
    """Returns the line that best shows the limit, with its label and its dashes."""
    if (log.threshold > 0).any():
        is_mixed = np.isnan(log.threshold) & ~log.skipped  # The block may have changed.
        values = np.where(is_mixed, log.part_threshold, log.threshold)
        return (
            (values, "Threshold", "-")
            if limits_norm(log)
            else (values, "Limit on each element", ":")
        )
    if (log.part_threshold > 0).any():
        return log.part_threshold, "Threshold (highest of the parts)", "--"
    return np.where(log.clipped, log.norm_after, np.nan), "Norm after clipping", "-."


def _name_worst_spike(axes: "Axes", log: LoggedSteps) -> None:
    """Writes beside the highest norm the name of the parameter that had most of it."""
    if not (log.norm > 0).any():
        return
    worst = np.nanargmax(log.norm)
    early = log.step[worst] - log.step[0] <= log.step[-1] - log.step[worst]
    axes.annotate(
        printable(log.words[log.largest[worst]] or "")[-60:],
        (log.step[worst], log.norm[worst]),
        xytext=(4 if early else -4, 2),
        textcoords="offset points",
        ha="left" if early else "right",
        fontsize=7,
        color="0.3",
        parse_math=False,
    ).set_in_layout(False)


class _Panel(NamedTuple):
    label: str
    height: float
    is_in: Callable[[Run], bool]
    draw: Callable[[Any, Run], None]


def _any_positive(values: np.ndarray) -> bool:
    return bool(((values > 0) & (values < math.inf)).any())


_PANELS = [
    _Panel("Loss", 1.5, lambda run: bool(run.training.series or run.validation_loss), _draw_loss),
    _Panel("Validation", 0.8, lambda run: run.score is not None, _draw_score),
    _Panel(
        "Gradient norm",
        1.5,
        lambda run: bool(run.log) or _any_positive(run.norm.values),
        _draw_norms,
    ),
    _Panel("Learning rate", 0.8, lambda run: _any_positive(run.rate.values), _draw_rate),
    _Panel(
        "Update ratio",
        0.8,
        lambda run: run.log is not None and _any_positive(run.log.update_ratio),
        _draw_update,
    ),
    _heat_map_panel("Norm by part", _largest_parts),
    _heat_map_panel("Activations", lambda log: courses(log, "activation")),
    _heat_map_panel("Attention logit", lambda log: courses(log, "attention_logit")),
]
