"""The DAVIS 2016 statistics: mean, recall and decay per sequence, and their averages."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np


def summarise_sequence(j_scores: Sequence[float], f_scores: Sequence[float]) -> dict[str, float]:
    """Return the mean, recall and decay of one sequence's J and F, as percentages.

    `j_scores` and `f_scores` hold a value from 0 to 1 for each scored frame, in order. DAVIS
    excludes the first and last frame of a sequence, which is the caller's responsibility.

    >>> summarise_sequence([1, 1, 0.5, 0.5], [1, 1, 1, 1])["jf_mean"]
    87.5
    """
    metrics = {"jf_mean": 50 * (fmean(j_scores) + fmean(f_scores))}
    for name, scores in (("j", np.array(j_scores)), ("f", np.array(f_scores))):
        # Adjacent quarters overlap by one frame, as in the official evaluation code.
        quarter_edges = np.round(np.linspace(0, len(scores) - 1, 5) + 1e-10).astype(int)
        first_quarter = scores[: quarter_edges[1] + 1]
        last_quarter = scores[quarter_edges[3] :]
        metrics[f"{name}_mean"] = 100 * fmean(scores)
        metrics[f"{name}_recall"] = 100 * fmean(scores > 0.5)
        metrics[f"{name}_decay"] = 100 * (fmean(first_quarter) - fmean(last_quarter))
    return metrics


def average_metrics(metric_dicts: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over the entries of `metric_dicts` that contain it.

    >>> average_metrics([{"j_mean": 80}, {"j_mean": 90}])
    {'j_mean': 85.0}
    """
    values_by_name: dict[str, list[float]] = {}
    for metrics in metric_dicts:
        for name, value in metrics.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in values_by_name.items()}
