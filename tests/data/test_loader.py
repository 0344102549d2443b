"""What overlaps in the loader, shown by events and ordering. A wait only times out where the test fails."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer

from project.data.loader import Loader
from project.data.samples import Deferred, Request, Samples, training_batches
from project.data.streams import DEVICE_WORK, SharedLock
from project.data.threads import start_map, stream_map
from project.engine.datamodule import DataModule

TIMEOUT = 20


def epoch(number, start=0):
    return [Request(np.arange(2) + 2 * batch, epoch=number, batch=batch) for batch in range(start, 3)]


def next_epoch(last):
    return epoch(last.epoch + 1)


class Numbered(Samples):
    """Each batch says which request it was loaded for. `loads` counts them by (epoch, batch), in any process."""

    threaded = True

    def __init__(self, threaded=True, during_load=None):
        self.threaded, self.during_load = threaded, during_load
        self.loads = torch.zeros(20, 3, dtype=torch.int64).share_memory_()
        self.reached_second_epoch = multiprocessing.Event()

    def __len__(self):
        return 6

    def load(self, request):
        self.loads[request.epoch, request.batch] += 1
        if request.epoch == 1:
            self.reached_second_epoch.set()
        if self.during_load:
            self.during_load(request)
        return {"loaded": torch.tensor([request.seed, request.epoch, *request.indices])}


def loaded(batches):
    return [batch["loaded"].tolist() for batch in batches]


def asked(requests):
    return [[request.seed, request.epoch, *request.indices] for request in requests]


@pytest.mark.parametrize("threaded", [True, False])
def test_next_epoch_is_under_way_before_it_is_asked_for(threaded):
    samples = Numbered(threaded)
    loader = Loader(samples, map(epoch, range(3)).__next__, 3, 2, next_epoch)
    batches = iter(loader)
    assert loaded(next(batches) for _ in range(3)) == asked(epoch(0))
    assert samples.reached_second_epoch.wait(TIMEOUT)
    assert loaded([*loader, *loader]) == asked(epoch(1) + epoch(2))
    loader.close()
    assert (samples.loads[:3] == 1).all()


@pytest.mark.parametrize("threaded", [True, False])
def test_batches_loaded_ahead_are_dropped_when_the_plan_differs(threaded):
    reseeded = [replace(request, seed=1) for request in epoch(7)]
    reordered = [replace(request, indices=request.indices[::-1]) for request in epoch(8)]
    plans = [epoch(0), epoch(0), epoch(5), epoch(6, start=1), reseeded, reordered, epoch(9), epoch(10)]
    loader = Loader(Numbered(threaded), iter(plans).__next__, 3, 2, next_epoch)
    for plan in plans[:-2]:
        assert loaded(loader) == asked(plan)
    assert loaded([next(iter(loader))]) == asked(epoch(9)[:1])
    assert loaded(loader) == asked(epoch(10))
    loader.close()


def test_error_is_raised_only_when_its_batch_is_drawn():
    def fail(request):
        if (request.epoch, request.batch) == (1, 1):
            raise OSError("unreadable")

    loader = Loader(Numbered(during_load=fail), map(epoch, [0, 0, 1]).__next__, 3, 2, next_epoch)
    assert loaded([*loader, *loader]) == 2 * asked(epoch(0))
    batches = iter(loader)
    assert loaded([next(batches)]) == asked(epoch(1)[:1])
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    loader.close()


def test_deferred_parts_overlap_and_arrive_in_order():
    finished = [threading.Event() for _ in range(3)]

    class LastFirst(Numbered):
        def load(self, request):
            def complete():
                assert all(later.wait(TIMEOUT) for later in finished[request.batch + 1 :])
                finished[request.batch].set()
                return Numbered.load(self, request)

            return {"part": Deferred(complete)}

    assert loaded(batch["part"] for batch in Loader(LastFirst(), lambda: epoch(0), 3, 2)) == asked(epoch(0))


def test_feeder_stays_off_the_device_while_the_lock_is_held():
    started = threading.Event()
    loader = Loader(Numbered(during_load=lambda request: started.set()), lambda: epoch(0), 3, 2)
    with ThreadPoolExecutor(1) as consumer:
        with DEVICE_WORK:
            batches = consumer.submit(loaded, loader)
            assert not started.wait(0.2)
            assert loaded(Loader(Numbered(), lambda: epoch(4), 3, workers=0)) == asked(epoch(4))
        assert batches.result(TIMEOUT) == asked(epoch(0))


def test_exclusive_lock_waits_for_readers_and_goes_ahead_of_new_ones():
    lock, order = SharedLock(), []

    def enter(context, name):
        with context:
            order.append(name)

    with ThreadPoolExecutor(2) as threads, lock.shared():
        threads.submit(enter, lock.shared(), "beside").result(TIMEOUT)
        writer = threads.submit(enter, lock, "writer")
        with pytest.raises(TimeoutError):
            writer.result(0.2)
        while not lock._waiting_writers:
            os.sched_yield()
        threads.submit(enter, lock.shared(), "late")
        enter(lock.shared(), "nested")
    assert order == ["beside", "nested", "writer", "late"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2])
def test_worker_processes_outlast_a_signal(number):
    loader = Loader(Numbered(False, lambda request: signal.raise_signal(number)), lambda: epoch(0), 3, 1)
    assert loaded(loader) == asked(epoch(0))
    loader.close()


@pytest.mark.parametrize("limit", [2, 3])
def test_trainer_uses_the_batches_loaded_ahead_and_none_follow_the_last_epoch(tmp_path, limit):
    seen = []

    class Data(DataModule):
        def read(self, root, training):
            self.training = Numbered()

    class Recording(LightningModule):
        def training_step(self, batch, batch_idx):
            assert self.trainer.datamodule.training.reached_second_epoch.wait(TIMEOUT)
            seen.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    data = Data(tmp_path, batch_size=2, workers=2, seed=5)
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=3, limit_train_batches=limit, **settings).fit(Recording(), data)
    assert loaded(seen) == [[5, i, *batch] for i in range(3) for batch in training_batches(6, 2, 5, i, 0, 1)[:limit]]
    assert (data.training.loads[:3, :limit] == 1).all() and data.training.loads.sum() == 3 * limit


def test_decoding_threads_start_no_threads_of_their_own():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert start_map(lambda _: torch.get_num_threads(), range(20), 11)() == [1] * 20
        with ThreadPoolExecutor(1) as other:
            assert other.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_maps_keep_the_order_and_raise_the_first_error():
    def square(number):
        if number >= 50:
            raise ValueError(f"item {number}")
        return number**2

    assert start_map(square, range(50), 4)() == list(stream_map(square, range(50), 3)) == [n**2 for n in range(50)]
    with pytest.raises(ValueError, match="item 50"):
        start_map(square, range(99), 4)()
