"""Where planes should lie for a disparity map, by k-means, which in one dimension has an exact solution."""

import numpy as np

_BINS = 256


def cluster_centres(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """The optimal `count` centres of rising `values` with positive `weights`, rising. Too few values are repeated."""
    if len(values) <= count:
        return values[np.linspace(0, len(values) - 1, count).round().astype(int)]
    mass, moment = (np.concatenate([[0], np.cumsum(part)]) for part in (weights, weights * values))
    # The squared error of a cluster is a constant less its moment squared over its mass. Rows are ends, columns starts.
    masses = mass[:, None] - mass
    gain = np.divide((moment[:, None] - moment) ** 2, masses, out=np.full(masses.shape, -np.inf), where=masses > 0)
    best, starts = gain[:, 0], []
    for _ in range(count - 1):
        totals = gain + best
        starts.append(totals.argmax(1))
        best = totals[np.arange(len(mass)), starts[-1]]
    cuts = [len(values)]
    for start in reversed(starts):
        cuts.insert(0, start[cuts[0]])
    return np.diff(moment[[0, *cuts]]) / np.diff(mass[[0, *cuts]])


def disparity_centres(disparity: np.ndarray, count: int) -> np.ndarray:
    """The cluster centres of a map in 0..1, nearest first."""
    counts = np.bincount((disparity.ravel() * _BINS).astype(np.intp).clip(0, _BINS - 1))
    used = np.flatnonzero(counts)
    return cluster_centres((used + 0.5) / _BINS, counts[used].astype(float), count)[::-1]


def imitation_target(disparity: np.ndarray, count: int) -> np.ndarray:
    """The plane disparities that training pulls towards: evenly spaced ones, drawn to the map's clusters."""
    return (0.3 * disparity_centres(disparity, count) + 0.7 * np.linspace(1, 0, count + 2)[1:-1]).astype(np.float32)
