"""What `lightning_internals` assumes of Lightning, on a plain module, so that an upgrade fails here first."""

import lightning
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from torch.utils.data import DataLoader

from project.engine import lightning_internals as internals
from project.engine.devices import SyncNorms


def stock(**settings):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, limit_val_batches=1, **quiet, **settings)


def test_the_data_of_the_running_call():
    seen = []

    class Model(BoringModel):
        def setup(self, stage):
            seen.append((internals.data_provider(self.trainer), internals.request_loader(self.trainer)))

    model, data, loader = Model(), BoringDataModule(), DataLoader(torch.zeros(2, 32))
    assert internals.attached_trainer(model) is None
    (trainer := stock(max_steps=1)).fit(model, data)
    trainer.predict(model, loader)
    assert internals.attached_trainer(model) is trainer
    assert seen[0][0] is data and seen[0][1].dataset is data.random_train and seen[1] == (loader, loader)


@pytest.mark.parametrize("validated", [False, True])
def test_seek_goes_on_after_a_batch_and_makes_up_a_validation(validated):
    events = []

    class Model(BoringModel):
        def on_fit_start(self):
            internals.seek(self.trainer, epoch=1, batch=2, total_batches=6, step=6, validated=validated)

        def on_train_batch_start(self, batch, batch_idx):
            events.append((self.current_epoch, self.global_step, internals.batches_consumed(self.trainer)))

        def on_validation_start(self):
            events.append("validation")

    stock(max_epochs=2, limit_train_batches=4, val_check_interval=2).fit(Model())
    assert events == ["validation"] * (not validated) + [(1, 6, (3, 7)), (1, 7, (4, 8)), "validation"]


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("required", [False, True])
def test_the_layer_sync_is_replaced_only_where_it_is_asked_for_or_required(asked, required):
    trainer, ours = stock(strategy="ddp", sync_batchnorm=asked), SyncNorms()
    internals.replace_torch_layer_sync(trainer, ours, required)
    assert trainer.strategy._layer_sync is (ours if asked or required else None)


def test_launched_ranks():
    trainer = stock(strategy="ddp", devices=2)
    assert internals.launched_ranks(trainer) is trainer.strategy.launcher.procs
    assert internals.launched_ranks(stock()) == []


def test_the_signal_broadcast_is_still_called_that():
    trainer = stock()
    assert "_broadcast_sigterm_tensor" in vars(type(trainer.fit_loop.epoch_loop))
    internals.skip_signal_broadcast(trainer)
    assert "_broadcast_sigterm_tensor" in vars(trainer.fit_loop.epoch_loop)
