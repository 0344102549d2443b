"""The suite's results as Markdown and as a chart."""

from pathlib import Path
from typing import Any

Row = dict[str, Any]

_COLUMNS = {
    "case": "Case",
    "interface": "Through",
    "samples": "Samples",
    "start_s": "Start, s",
    "pack_s": "Pack, s",
    "training": "Train /s",
    "baseline": "Baseline /s",
    "ratio": "Ratio",
    "target": "Target /s",
    "data_wait": "Wait",
    "validation": "Score /s",
    "predict_one_s": "Predict one, s",
    "inputs": "Inputs",
    "predict_many_s": "Predict all, s",
    "export_s": "ONNX, s",
    "peak_gb": "Peak, GB",
    "gpu_gb": "GPU, GB",
}


def _cell(key: str, value: Any) -> str:
    if not isinstance(value, int | float):
        return value or ""
    return f"{value:.0%}" if key == "data_wait" else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[Row]) -> str:
    rows = [row | ({"ratio": row["training"] / row["baseline"]} if "baseline" in row else {}) for row in rows]
    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows)]
    lines = [[_COLUMNS[key] for key in keys], ["---"] * len(keys), *([_cell(k, r.get(k)) for k in keys] for r in rows)]
    extras = [f"- {row['case']}: {key}: {_cell(key, row[key])}" for row in rows for key in row if key not in _COLUMNS]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *extras])


def chart(rows: list[Row], hardware: str, path: Path) -> None:
    """Each case's training rate over its baseline's, from its first row."""
    from matplotlib.figure import Figure

    ratios: dict[str, float] = {}
    for row in (row for row in rows if "baseline" in row):
        ratios.setdefault(row["case"], row["training"] / row["baseline"])
    figure = Figure((8, 1.2 + 0.32 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#3b6fb6"), fmt="%.1f×", padding=3)
    axes.axvline(1, color="#444", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Training rate over the baseline's", title=hardware)
    figure.savefig(path, dpi=100)
