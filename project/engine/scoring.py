"""Collecting a split's results from all devices, so that each sample counts exactly once."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torchmetrics import Metric, MetricCollection

from project.engine.distributed import from_all_ranks, world_size

# One entry per sample under each key: a tensor's first axis, or a list.
Rows = dict[str, Any]
Metrics = Mapping[str, Metric | MetricCollection]

METRIC_INPUTS = ("preds", "target")  # rows that go to the metrics, and are not kept


class Scorer:
    """Updates `metrics` with each batch's `preds` and `target`, and keeps its other rows.

    Every rank gets every batch, in the order of a run on one device. So any metric gives the same result on any
    number of devices, to the last bit, which summing each rank's state would not.
    """

    def __init__(self, make_metrics: Callable[[], Metrics], device: torch.device) -> None:
        self.make_metrics, self.device = make_metrics, device
        self.count = self.seen = 0  # the samples kept from all ranks, and those that this rank has added
        self._columns: Rows = {}

    @cached_property
    def metrics(self) -> Metrics:
        """Made after the first batch, on which it may depend what can be scored."""
        metrics = self.make_metrics()
        for metric in metrics.values():
            metric.to(self.device).reset()
            for part in metric.modules():
                if isinstance(part, Metric):
                    part.distributed_available_fn = _never
        return metrics

    def add(self, rows: Rows, repeats: int = 0) -> None:
        """Take this rank's batch, whose last `repeats` samples only even out the ranks. All ranks must call this."""
        self.seen += len(rows["index"])
        if repeats:
            rows = {name: column[: len(column) - repeats] for name, column in rows.items()}
        for part in from_all_ranks(move_data_to_device(rows, "cpu")) if world_size() > 1 else [rows]:
            if not len(part["index"]):
                continue
            if self.metrics:
                inputs = move_data_to_device([part[name] for name in METRIC_INPUTS if name in part], self.device)
                for metric in self.metrics.values():
                    metric.update(*inputs)
            for name, column in part.items():
                if name not in METRIC_INPUTS:
                    self._append(name, column)
            self.count += len(part["index"])

    def rows(self) -> Rows:
        """All samples' rows on the host, ordered by their `index`."""
        order = self._columns["index"][: self.count].cpu().argsort()
        return {
            name: column[: self.count].cpu()[order] if isinstance(column, torch.Tensor) else [column[i] for i in order]
            for name, column in self._columns.items()
        }

    def compute(self) -> dict[str, Any]:
        """Each metric's result. One that gives a dictionary has an entry for each key, after its own name."""
        results = {}
        for name, metric in self.metrics.items():
            result = metric.compute()
            metric.reset()
            for key, value in result.items() if isinstance(result, Mapping) else [("", result)]:
                results["_".join(filter(None, (name, key)))] = value
        return results

    def _append(self, name: str, values: Any) -> None:
        if not isinstance(values, torch.Tensor):
            self._columns.setdefault(name, []).extend(values)
            return
        # One growing buffer. Small tensors kept from each batch would lie between its large freed ones and keep the
        # allocator from reusing those, so that memory would grow with samples x classes.
        buffer, end = self._columns.get(name, values[:0]), self.count + len(values)
        if end > len(buffer):
            grown = values.new_empty((max(2 * end, 1024 if values[0].numel() < 64 else 0), *values.shape[1:]))
            grown[: self.count] = buffer[: self.count]
            self._columns[name] = buffer = grown
        buffer[self.count : end] = values


def _never() -> bool:
    return False
