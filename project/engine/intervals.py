"""95% confidence intervals of scores, for the choice of the scored samples. They do not cover the choice of seed."""

import math
from typing import Any

import numpy as np

Interval = tuple[float, float]

_Z = 1.959964


def share_interval(share: float, count: int) -> Interval:
    """Wilson's interval for a share of `count` samples, such as an accuracy."""
    spread = _Z**2 / count
    centre, reach = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(0.0, (centre - reach) / (1 + spread)), min(1.0, (centre + reach) / (1 + spread))


def mean_interval(values: Any) -> Interval | None:
    """Student's interval for the mean of each sample's value, where NaN is no value. One value gives none."""
    from scipy.special import stdtrit

    values = np.asarray(values, np.float64)
    if len(values := values[~np.isnan(values)]) < 2:
        return None
    reach = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - reach), float(values.mean() + reach)
