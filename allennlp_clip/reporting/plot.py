"""Draws runs, one to a row. matplotlib is imported late, since training loads this module too."""

from pathlib import Path
from typing import Any, Dict, Sequence, Tuple

import numpy as np

from allennlp_clip.health.verdict import find_trouble
from allennlp_clip.reporting.findings import percent
from allennlp_clip.reporting.text import printable
from allennlp_clip.runlog.files import ReportError
from allennlp_clip.runlog.run import Run

FORMATS = (".png", ".svg", ".pdf")

_BINS = 1000
# From the palette of Okabe and Ito, which readers with colour blindness can tell apart.
_NORM, _CLIPPED, _SKIPPED, _THRESHOLD = "#0072B2", "#E69F00", "#D55E00", "#000000"
_LOSS = "#009E73"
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
    if path.suffix.lower() not in FORMATS:
        raise ReportError(f"--plot is '{path}', but must end in one of {', '.join(FORMATS)}.")


def save(runs: Sequence[Run], path: Path) -> None:
    from matplotlib import rc_context

    with rc_context(_STYLE):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draw(runs).savefig(path, dpi=200)
        except OSError as error:
            raise ReportError(f"Cannot write {path}: {error.strerror or error}.") from None


def draw(runs: Sequence[Run]) -> Any:
    from matplotlib.figure import Figure

    has_loss = any(np.isfinite(run.loss).any() for run in runs)
    widths = [5, 1, 3.5] if has_loss else [5, 1]
    figure = Figure(figsize=(9 if has_loss else 7, 0.65 + 1.9 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), len(widths), squeeze=False, width_ratios=widths)
    ranges = [_range(run) for run in runs]
    low, high = min(r[0] for r in ranges), max(r[1] for r in ranges)
    if high / low < 1e5:  # One scale is easier to compare, unless one run would flatten the rest.
        ranges = [(low, high)] * len(runs)

    legend: Dict[str, Any] = {}
    for run, limits, (series, spread, *rest) in zip(runs, ranges, grid):
        spread.sharey(series)
        series.set(yscale="log", ylim=limits, ylabel="Gradient norm")
        _draw_series(series, run)
        _draw_spread(spread, run, limits)
        for axes in rest:
            _draw_loss(axes, run)
        handles, labels = series.get_legend_handles_labels()
        legend.update(zip(labels, handles))
    for axes, label in zip(grid[-1], ["Optimizer step", "Steps", "Optimizer step"]):
        axes.set_xlabel(label)
    figure.legend(
        legend.values(),
        legend,
        loc="outside upper center",
        ncols=min(5, len(legend)),
        frameon=False,
    )
    return figure


def thinned(values: np.ndarray) -> np.ndarray:
    """The indices of the highest and the lowest positive value in each stretch of the run."""
    kept = np.flatnonzero(values > 0)
    if len(kept) <= 2 * _BINS:
        return kept
    chosen = [kept[0], kept[-1]]
    for stretch in np.split(kept, kept.searchsorted(np.linspace(0, len(values), _BINS + 1)[1:-1])):
        if len(stretch):
            chosen += [stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]]
    return np.unique(chosen)


def _range(run: Run) -> Tuple[float, float]:
    values = np.concatenate([run.norm, _threshold(run)[0]])
    values = np.log10(values[values > 0]).clip(-100, 100)
    if not len(values):
        return 0.1, 10.0
    span = max(float(np.ptp(values)), 1.0)
    return 10 ** (values.min() - 0.08 * span), 10 ** (values.max() + 0.2 * span)


def _threshold(run: Run) -> Tuple[np.ndarray, str, str]:
    """The line that best shows the limit, with its label and its dashes."""
    if (run.threshold > 0).any():
        is_mixed = np.isnan(run.threshold) & ~run.skipped  # The block may have changed.
        values = np.where(is_mixed, run.part_threshold, run.threshold)
        return (
            (values, "Threshold", "-")
            if run.limits_norm
            else (values, "Limit on each element", ":")
        )
    if (run.part_threshold > 0).any():
        return run.part_threshold, "Threshold (highest of the parts)", "--"
    return np.where(run.clipped, run.norm_after, np.nan), "Norm after clipping", "-."


def _draw_loss(axes: Any, run: Run) -> None:
    from matplotlib.ticker import MaxNLocator

    losses = np.where(np.isfinite(run.loss), run.loss, np.nan).clip(-1e100, 1e100)
    known = losses[~np.isnan(losses)]
    axes.set_title("Loss" if len(known) else "Loss (not logged)", loc="left")
    if not len(known):
        axes.set(xticks=[], yticks=[])
        return
    kept = thinned(losses if known.min() > 0 else losses - known.min() + 1 + abs(known.min()))
    axes.plot(
        run.step[kept], losses[kept], color=_LOSS, lw=0.7, marker="." if len(kept) < 50 else None
    )
    if known.min() >= 0 and known.max() > 30 * known.min() and known.max() > 0:
        axes.set_yscale("log")
    axes.set_xlim(run.step[0] - 1, run.step[-1] + 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y", color="0.9", lw=0.5)


def _draw_series(axes: Any, run: Run) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    kept = thinned(run.norm)
    marker = "." if len(kept) < 50 else None
    axes.plot(run.step[kept], run.norm[kept], color=_NORM, lw=0.7, marker=marker, label="Norm")
    threshold, label, dashes = _threshold(run)
    kept = thinned(threshold)
    if len(kept):
        style = {
            "color": _THRESHOLD,
            "lw": 0.9,
            "ls": dashes,
            "marker": "_" if len(kept) < 20 else None,
        }
        axes.plot(run.step[kept], threshold[kept], label=label, zorder=4, **style)
    kept = thinned(np.where(run.clipped, run.norm, np.nan))
    if len(kept):
        style = {"color": _CLIPPED, "ms": 2.5 if len(kept) > 100 else 4, "mew": 0}
        axes.plot(run.step[kept], run.norm[kept], "o", label="Clipped", zorder=3, **style)
    kept = thinned(run.skipped.astype(float))
    if len(kept):  # These have no norm, so they go along the top.
        style = {"color": _SKIPPED, "ms": 4, "transform": axes.get_xaxis_transform()}
        axes.plot(run.step[kept], np.full(len(kept), 0.97), "x", label="Skipped", **style)
    trouble = find_trouble(run)
    if trouble is not None:
        axes.axvspan(
            trouble.step, run.step[-1] + 1, color="0.93", lw=0, zorder=0, label="In trouble"
        )
    if run.outcome.error is not None:
        axes.axvline(run.step[-1] + 1, color=_SKIPPED, lw=1, ls="--", label="Training stopped")

    name = run.name if len(run.name) <= 40 else f"…{run.name[-39:]}"
    rule = f"{run.rule}, " if run.rule else ""
    title = f"{name} ({rule}{percent(float(run.clipped.mean()))} clipped)"
    axes.set_title(printable(title), loc="left", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_ylim()
    if low > 1e-4 and high < min(1e5, 300 * low):  # Powers of ten alone would give few labels.
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.02)
    axes.grid(axis="y", color="0.9", lw=0.5)
    _name_worst_spike(axes, run)


def _name_worst_spike(axes: Any, run: Run) -> None:
    if not (run.norm > 0).any():
        return
    worst = np.nanargmax(run.norm)
    early = run.step[worst] - run.step[0] <= run.step[-1] - run.step[worst]
    axes.annotate(
        printable(run.words[run.largest[worst]] or "")[-60:],
        (run.step[worst], run.norm[worst]),
        xytext=(4 if early else -4, 2),
        textcoords="offset points",
        ha="left" if early else "right",
        fontsize=7,
        color="0.3",
        parse_math=False,
    ).set_in_layout(False)


def _draw_spread(axes: Any, run: Run, limits: Tuple[float, float]) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    edges = np.geomspace(*limits, 41)
    drawn = run.norm > 0
    everything = np.histogram(run.norm[drawn], edges)[0]
    clipped = np.histogram(run.norm[drawn & run.clipped], edges)[0]
    for counts, color in ((everything, _NORM), (clipped, _CLIPPED)):
        axes.stairs(counts, edges, orientation="horizontal", fill=True, color=color)
    axes.xaxis.set_major_locator(MaxNLocator(2, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(axis="y", which="both", left=False, labelleft=False)
    axes.set_title("Distribution", loc="left")
