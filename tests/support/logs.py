import json


def write_log(folder, norms, thresholds=None, rule="norm", error=None, name="layer.weight"):
    """A run's folder, as training would leave it. A norm of None is a skipped step."""
    folder.mkdir(exist_ok=True)
    if not isinstance(thresholds, list):
        thresholds = [thresholds] * len(norms)
    lines = []
    for step, (norm, threshold) in enumerate(zip(norms, thresholds), 1):
        record = {"step": step, "epoch": 0, "norm": norm, "threshold": threshold, "largest": name}
        record.update(clipped=bool(norm and threshold and norm > threshold), skipped=norm is None)
        lines.append(json.dumps({**record, "clipper": {"type": rule}} if step == 1 else record))
    (folder / "gradient_clipping.jsonl").write_text("\n".join(lines) + "\n")
    (folder / ("gradient_clipping_error.txt" if error else "metrics.json")).write_text(
        error or "{}"
    )
    return folder
