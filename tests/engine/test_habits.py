"""What someone who knows Lightning tries, with a stock Trainer, in every task."""

import copy
import functools
import logging
import math
from logging.handlers import BufferingHandler
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import project
from project.cli.config import compose
from project.engine.arguments import locate
from project.engine.datamodule import DataModule
from project.engine.optim.schedule import ScheduleLR
from project.engine.task import Task
from project.errors import UserError
from tests.support import Forked, run
from tests.workloads import HABITS, TINY, each_task


@functools.cache
def settings(task):
    config = compose("train", TINY[task])
    model, data = config["model"] | {key: config[key] for key in ("optimizer", "schedule")}, config["data"]
    return locate(model.pop("_target_"), Task), model, locate(data.pop("_target_"), DataModule), data


def new_model(task, kind=None, **changes):
    torch.manual_seed(0)
    return (kind or settings(task)[0])(**settings(task)[1] | changes)


def new_data(task, **changes):
    return settings(task)[2](**settings(task)[3] | changes)


def own_loader(task, **options):
    return DataLoader(HABITS[task].dataset(), 4, collate_fn=HABITS[task].collate, **options)


def stock(**changes):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    short = {"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 0, "num_sanity_val_steps": 0}
    return lightning.Trainer(**{"accelerator": "cpu", **quiet, **short, **changes})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A task's checkpoint after two steps."""

    @functools.cache
    def checkpoint(task):
        (trainer := stock()).fit(new_model(task), new_data(task))
        trainer.save_checkpoint(path := tmp_path_factory.mktemp(task) / "model.ckpt")
        return path

    return checkpoint


@pytest.fixture
def rates():
    """The first group's learning rate at each optimiser step."""
    used = []
    hook = register_optimizer_step_post_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"]))
    yield used
    hook.remove()


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def count_samples(outputs):
    return sum(len(next(iter(part.values())) if isinstance(part, dict) else part) for part in outputs)


@each_task
def test_test_and_predict_with_the_data_module(task, saved):
    model, data = project.load(saved(task)), new_data(task)
    (validated,) = stock(limit_val_batches=None).validate(model, data, verbose=False)
    assert stock().test(model, data, verbose=False) == [validated]  # the demos have no test split
    assert count_samples(stock().predict(model, data)) == len(data.validation)


@each_task
def test_own_dataloader(task):
    model, trainer = new_model(task), stock(limit_val_batches=None)
    trainer.fit(model, own_loader(task, shuffle=True), own_loader(task))
    monitor = model.monitor[0]
    assert math.isfinite(trainer.callback_metrics[f"val/{monitor}"]) and len(model.rows["index"]) == 23
    trainer.save_checkpoint("own.ckpt")
    loaded = project.load("own.ckpt")
    (tested,) = stock().test(loaded, own_loader(task), verbose=False)
    assert tested[f"test/{monitor}"] == pytest.approx(model.scores[f"val/{monitor}"], rel=1e-6)
    assert count_samples(stock().predict(loaded, own_loader(task))) == 23


@each_task
@pytest.mark.slow
def test_own_data_module_counts_each_sample_once_on_two_devices(task):
    class Own(lightning.LightningDataModule):
        def train_dataloader(self):
            return own_loader(task)

        val_dataloader = train_dataloader

    def fit():
        (trainer := stock(devices=2, strategy="ddp", limit_val_batches=None)).fit(model := new_model(task), Own())
        trainer.save_checkpoint("own.ckpt")
        return model.rows["index"].tolist(), model.scores

    indices, scores = Forked(fit, 2).wait()[0]
    stock(limit_val_batches=None).validate(model := project.load("own.ckpt"), Own(), verbose=False)
    assert indices == list(range(23)) and model.scores == pytest.approx(scores, rel=1e-3, abs=1e-4, nan_ok=True)


@each_task
def test_own_dataset_resumes_exactly(task):
    def fit(model, steps, checkpoint=None):
        data = settings(task)[2](HABITS[task].dataset(), batch_size=4, val_fraction=0.2)
        trainer = stock(max_steps=steps, limit_train_batches=None, limit_val_batches=None)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return trainer

    class Save(settings(task)[0]):
        def after_step(self):
            super().after_step()
            if self.global_step == 2:
                self.trainer.save_checkpoint("half.ckpt")

    fit(whole := new_model(task, Save), 4)
    fit(resumed := new_model(task), 4, "half.ckpt")
    same_weights(whole, resumed)
    assert len(whole.rows["index"]) == 4
    run("evaluate", "checkpoint=half.ckpt").refused("data.root")


@pytest.mark.parametrize("task", [task for task in HABITS if HABITS[task].backbone])
def test_own_backbone(task):
    backbone = HABITS[task].backbone()
    before = copy.deepcopy(backbone)
    model = new_model(task, backbone=backbone, backbone_args=None, weights=None)
    (trainer := stock(max_epochs=2, limit_val_batches=1)).fit(model, new_data(task))
    assert not torch.equal(next(backbone.parameters()), next(before.parameters())) and "backbone" not in model.hparams
    trainer.save_checkpoint("own.ckpt")
    same_weights(project.load("own.ckpt", backbone=HABITS[task].backbone()), model)
    same_weights(type(model).load_from_checkpoint("own.ckpt", backbone=HABITS[task].backbone()), model)
    with pytest.raises(UserError, match=r"project.load\(CHECKPOINT, backbone="):
        project.load("own.ckpt")


@each_task
def test_torchvision_transforms_are_applied_and_seeded(task):
    def fit(augment):
        stock().fit(model := new_model(task), new_data(task, augment=augment))
        return torch.nn.utils.parameters_to_vector(p.contiguous() for p in model.parameters())

    steps = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.5, 0.5)])
    assert torch.equal(fit(steps), fit(steps)) and not torch.equal(fit(steps), fit([v2.Identity()]))


@each_task
def test_a_subclass_with_its_own_constructor_step_and_optimiser(task, rates):
    class Mine(settings(task)[0]):
        def __init__(self, gamma=2.0, **kwargs):
            super().__init__(**kwargs)
            self.gamma, self.steps = gamma, 0

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.gamma * self.losses(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), lr=1e-4)

    (trainer := stock(limit_val_batches=1)).fit(model := new_model(task, Mine, gamma=3.0), new_data(task))
    assert model.steps == 2 and rates == [1e-4] * 2 and model.hparams.gamma == 3.0
    trainer.save_checkpoint("mine.ckpt")
    assert Mine.load_from_checkpoint("mine.ckpt").gamma == 3.0
    same_weights(elsewhere := project.load("mine.ckpt"), model)  # where the class cannot be imported
    assert type(elsewhere) is settings(task)[0]


def test_a_subclass_that_predicts_in_its_own_way_is_never_opened_as_its_base():
    class Mine(settings("imagenet")[0]):
        def build(self, pretrained):
            return super().build(pretrained)

    stock().fit(model := new_model("imagenet", Mine), new_data("imagenet"))
    model.save("mine.ckpt")
    with pytest.raises(UserError, match="Cannot import"):
        project.load("mine.ckpt")


@each_task
def test_the_built_in_schedule_is_a_scheduler_that_others_replace(task, rates):
    constant = {"optimizer": {"lr": 1e-3}, "schedule": {"name": "constant", "warmup_fraction": 0, "warmup_epochs": 0}}

    class Stepped(settings(task)[0]):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]

    stock(max_epochs=2).fit(new_model(task, Stepped, **constant), new_data(task))
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
    rates.clear()
    averaging = StochasticWeightAveraging(5e-4, 1, annealing_epochs=1)
    stock(max_epochs=3, limit_train_batches=1, callbacks=[averaging]).fit(new_model(task, **constant), new_data(task))
    assert rates[0] == 1e-3 and rates[-1] == pytest.approx(5e-4)
    (trainer := stock()).fit(new_model(task), new_data(task))
    assert isinstance(trainer.lr_scheduler_configs[0].scheduler, ScheduleLR)


@each_task
def test_the_learning_rate_finder(task, rates):
    model, data, trainer = (
        new_model(task, schedule={"name": "constant", "warmup_fraction": 0}),
        new_data(task),
        stock(max_epochs=9),
    )
    found = Tuner(trainer).lr_find(model, datamodule=data, num_training=3, min_lr=1e-6, max_lr=1e-3)
    assert rates == pytest.approx(found.results["lr"]) and rates[-1] == pytest.approx(1e-3)
    model.lr = 0.005  # as the finder does, once it has enough points to suggest one
    stock().fit(model, data)
    assert rates[-1] == 0.005 and model.hparams.optimizer["lr"] == 0.005


@each_task
def test_hparams_and_loading(task, saved):
    kind, arguments, changes = *settings(task)[:2], HABITS[task].changed_arguments
    model = kind.load_from_checkpoint(saved(task))
    assert dict(model.hparams) == arguments
    (fresh := new_model(task)).load_state_dict(torch.load(saved(task))["state_dict"])
    same_weights(fresh, model)
    changed = kind.load_from_checkpoint(saved(task), **changes)
    assert dict(changed.hparams) == arguments | changes
    torch.testing.assert_close(changed.export_tensors(), model.export_tensors())


@each_task
def test_weight_averaging_is_what_is_scored_and_saved(task):
    model, trainer = new_model(task), stock(callbacks=[EMAWeightAveraging(decay=0.5)], limit_val_batches=None)
    trainer.fit(model, new_data(task))
    trainer.save_checkpoint("ema.ckpt")
    stock(limit_val_batches=None).validate(loaded := project.load("ema.ckpt"), new_data(task), verbose=False)
    same_weights(loaded, model)
    assert loaded.scores.items() <= model.scores.items()


@each_task
def test_finetuning_freezes_and_thaws(task):
    snapshots = []

    def first_layer(module):
        trained = module.net.backbone if hasattr(module.net, "backbone") else module.net
        return next(layer for layer in trained.modules() if getattr(layer, "weight", torch.empty(0)).ndim == 4)

    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(first_layer(module))

        def finetune_function(self, module, epoch, optimizer):
            snapshots.append(next(first_layer(module).parameters()).detach().clone())
            if epoch == 1:
                self.unfreeze_and_add_param_group(first_layer(module), optimizer, 1e-3)

    stock(max_epochs=3, callbacks=[Thaw()], gradient_clip_val=1.0).fit(new_model(task), new_data(task))
    assert torch.equal(snapshots[0], snapshots[1]) and not torch.equal(snapshots[1], snapshots[2])


@each_task
def test_a_compiled_submodule_saves_and_loads_as_a_plain_one(task, saved):
    model = project.load(saved(task))
    name = next(name for name, child in model.net.named_children() if list(child.parameters()))
    setattr(model.net, name, torch.compile(getattr(model.net, name), backend="eager"))
    model.save("compiled.ckpt")
    same_weights(project.load("compiled.ckpt"), project.load(saved(task)))
    assert not any(model.load_state_dict(torch.load(saved(task))["state_dict"]))


@each_task
def test_overfit_batches_repeats_its_batches(task):
    seen = []

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.append([part.clone() for part in batch.values() if isinstance(part, torch.Tensor)])

    stock(overfit_batches=1, max_epochs=2, check_val_every_n_epoch=9, callbacks=[Watch()]).fit(
        new_model(task), new_data(task)
    )
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@each_task
def test_the_schedule_follows_max_time(task, rates, monkeypatch):
    # A clock on which each step takes a second.
    monkeypatch.setattr(lightning.pytorch.callbacks.Timer, "time_elapsed", lambda *_: float(len(rates)))
    model = new_model(task, optimizer={"lr": 1e-3}, schedule={"name": "cosine", "warmup_fraction": 0.25})
    stock(max_epochs=None, max_time={"seconds": 8}, limit_train_batches=None).fit(model, new_data(task))
    assert len(rates) == 8 and rates[0] < 1e-4 and max(rates) > 9e-4 and rates[-1] < 3e-4


def test_a_run_without_any_limit_needs_a_schedule_without_one():
    with pytest.raises(UserError, match="max_time"):
        stock(max_epochs=-1).fit(new_model("imagenet"), new_data("imagenet"))


@each_task
def test_a_loaded_model_takes_on_the_settings_of_its_new_data(task, saved):
    changes, model = HABITS[task].changed_data, project.load(saved(task))
    before = dict(model.facts)
    (trainer := stock()).fit(model, new_data(task, **changes))
    trainer.save_checkpoint("again.ckpt")
    again = project.load("again.ckpt")
    assert again.facts != before and again.facts == model.facts
    assert all(again.trained_on["arguments"][key] == value for key, value in changes.items())


@each_task
def test_any_metric_can_be_added(task, saved):
    class Samples(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("count", torch.tensor(0), "sum")

        def update(self, preds, target):
            assert len(preds) == len(target)
            self.count += len(preds)

        def compute(self):
            return self.count

    def count(devices):
        model, data = project.load(saved(task)), new_data(task)
        model.metrics["samples"] = Samples()
        stock(limit_val_batches=None, devices=devices, strategy="ddp").validate(model, data, verbose=False)
        return model.scores["val/samples"], len(data.validation)

    counted, samples = Forked(lambda: count(3), 3).wait()[0]
    assert counted >= samples and (counted, samples) == Forked(lambda: count(1)).wait()[0]


@each_task
def test_python_arguments_are_validated(task):
    for make, changes in [
        (new_model, {"weights": 3.5j}),
        (new_model, {"optimizer": {"name": "Adam"}}),
        (new_data, {"batch_size": 0}),
    ]:
        with pytest.raises(UserError, match="does not fit"):
            make(task, **changes)


@pytest.mark.parametrize("changes", [{"loss": "BCE"}, {"smoothing": "0.1"}, {"mirror": "false"}, {"ema_every": 2.0}])
def test_an_argument_that_only_looks_right_is_refused(changes):
    with pytest.raises(UserError, match=f"model.{next(iter(changes))}"):
        new_model("imagenet", **changes)


def test_an_object_among_the_arguments_is_used_as_it_is():
    arguments = settings("imagenet")[1]["backbone_args"] | {"act_layer": torch.nn.SiLU}
    stock().fit(model := new_model("imagenet", backbone_args=arguments), new_data("imagenet"))
    assert isinstance(model.net.backbone.act1, torch.nn.SiLU)
    model.save("silu.ckpt")
    same_weights(project.load("silu.ckpt", backbone_args=arguments), model)


def test_images_that_are_normalised_already_are_refused():
    loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 2), 4)
    with pytest.raises(UserError, match=r"mean=\(0, 0, 0\)"):
        stock().fit(new_model("imagenet"), loader)
    stock().fit(model := new_model("imagenet", mean=(0, 0, 0), std=(1, 1, 1)), loader)
    assert model.facts["classes"] == ["0", "1"]


def test_a_data_modules_loaders_can_be_given_in_its_place():
    (data := new_data("imagenet")).setup("fit")
    stock(limit_val_batches=None).fit(model := new_model("imagenet"), data.train_dataloader(), data.val_dataloader())
    stock(limit_val_batches=None).fit(whole := new_model("imagenet"), new_data("imagenet"))
    same_weights(model, whole)
    assert model.scores == whole.scores


@pytest.mark.parametrize(("logger", "written"), [("csv", ["csv"]), ("tensorboard", ["tensorboard"]), ("none", [])])
def test_loggers(logger, written):
    run("train", *TINY["imagenet"], f"logger={logger}", "run.dir=run").succeeded()
    assert sorted(path.name for path in Path("run").iterdir() if path.is_dir()) == ["checkpoints", *written]
    if logger == "csv":
        assert "val/top1" in Path("run/csv/version_0/metrics.csv").read_text()


def test_callbacks_and_metrics_from_the_command_line(monkeypatch):
    summary = BufferingHandler(10)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.callbacks.model_summary"), "handlers", [summary])
    chosen = ["callbacks=[early_stopping,ema,lr_monitor,model_summary]", "callbacks.early_stopping.patience=1"]
    metric = ["metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:6,average:macro}"]
    longer = ["callbacks.early_stopping.min_delta=1", "trainer.max_epochs=9", "logger=csv", "run.dir=run"]
    text = run("train", *TINY["imagenet"], *chosen, *metric, *longer).succeeded().text
    assert "Epoch 2," in text and "Epoch 3," not in text and "val/f1" in text
    assert "net.backbone" in summary.buffer[0].getMessage()
    assert "averaging_state" in torch.load("run/checkpoints/best.ckpt")


@pytest.mark.parametrize("callback", ["swa", "device_stats"])
def test_other_callbacks_run(callback):
    run("train", *TINY["imagenet"], f"callbacks={callback}", "trainer.max_epochs=3", "run.dir=run").succeeded()
    assert project.load("run/checkpoints/last.ckpt").name == "imagenet"
