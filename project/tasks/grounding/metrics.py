"""Scores of predicted boxes. Boxes are xyxy, (N, 4), and a box's width is x2 - x1."""

import numpy as np

PERCENTS = range(50, 95, 5)


def paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high - low).astype(np.float64).clip(min=0).prod(1)

    overlap = area(np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:]))
    union = area(first[:, :2], first[:, 2:]) + area(second[:, :2], second[:, 2:]) - overlap
    return np.divide(overlap, union, out=np.zeros_like(union), where=union > 0)


def precisions(ious: np.ndarray) -> dict[str, float]:
    """The mean IoU, and the share of IoUs strictly above each threshold: `pr50` to `pr90`."""
    shares = {f"pr{percent}": float((ious > percent / 100).mean()) for percent in PERCENTS}
    return {"pr50": shares["pr50"], "mean_iou": float(ious.mean())} | shares
