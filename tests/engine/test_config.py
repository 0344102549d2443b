import inspect
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from lightning import Trainer

import project
from project.cli.config import compose
from project.engine.arguments import construct, locate, to_builtin
from project.engine.configs import CONF, task_targets
from project.engine.datamodule import DataModule
from project.engine.optim.optimizer import OptimizerSettings
from project.engine.optim.schedule import Schedule
from project.engine.task import Task
from project.errors import UserError
from tests.support import metrics, run, write_photos
from tests.workloads import TINY

SIMCLR = TINY["simclr"]
RECIPES = sorted(str(path.relative_to(CONF / "recipe").with_suffix("")) for path in CONF.glob("recipe/*/*.yaml"))


@pytest.mark.parametrize("task", task_targets())
def test_the_command_line_has_every_key_with_pythons_default(task):
    config = compose("train", [f"task={task}", "data.root=here"])
    model = locate(config["model"].pop("_target_"), Task)()
    data = locate(config["data"].pop("_target_"), DataModule)("here")
    assert model.name == task
    assert config["model"] | {"optimizer": None, "schedule": None} == model.hparams
    assert config["data"] == data.arguments | {"root": "here"}
    assert config["optimizer"] == to_builtin(asdict(model.optimizer_settings))
    assert config["schedule"] == to_builtin(asdict(model.schedule))
    written = yaml.safe_load((CONF / f"task/{task}.yaml").read_text())
    assert written.keys() == {"model", "data", "trainer"} and {*written["model"], *written["data"]} == {"_target_"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_composes_into_valid_settings(recipe):
    config = compose("train", [f"recipe={recipe}", "data.root=here"])
    assert config["task"] == recipe.partition("/")[0]
    for section, base in (("model", Task), ("data", DataModule)):
        assert construct(locate(config[section].pop("_target_"), base), config[section], section)
    assert construct(OptimizerSettings, config["optimizer"], "optimizer")
    assert construct(Schedule, config["schedule"], "schedule")


def test_the_config_is_composed_once(monkeypatch):
    loaded, load = [], ConfigLoaderImpl._load_configuration_impl

    def counted(self, config_name, *args, **kwargs):
        loaded.append(config_name)
        return load(self, config_name, *args, **kwargs)

    monkeypatch.setattr(ConfigLoaderImpl, "_load_configuration_impl", counted)
    monkeypatch.setattr("hydra.compose", lambda *args, **kwargs: pytest.fail("composed again"))
    run("train", *SIMCLR, "trainer.max_steps=1").succeeded()
    assert set(loaded) == {"train"}


def test_help_lists_a_tasks_settings_and_their_meanings():
    text = run("train", "task=imagenet", "data.root=.", "--help").succeeded().text
    assert "smoothing: 0.0" in text and "mixup, cutmix: their alphas" in text
    assert yaml.safe_load(run("train", *SIMCLR, "--cfg", "job").succeeded().text) == compose("train", SIMCLR)


def test_a_recipe_can_refer_to_a_default():
    assert (
        compose("train", ["task=simclr", "data.root=x", "data.val_batch_size=${data.batch_size}"])["data"][
            "val_batch_size"
        ]
        == 256
    )


def test_no_trainer_argument_needs_a_plus():
    assert set(compose("train", ["task=simclr"])["trainer"]) == set(inspect.signature(Trainer.__init__).parameters) - {
        "self"
    }


def test_demo_runs_only_without_data_or_recipe():
    assert compose("train", ["task=simclr"])["recipe"] == "simclr/demo"
    assert compose("train", ["task=simclr", "data.batch_size=6"])["data"]["batch_size"] == 6
    assert compose("train", ["task=simclr", "data.root=x"])["recipe"] is None
    lines = run("train", *SIMCLR, "trainer.max_steps=1").succeeded().text.splitlines()
    assert "demo" in lines[0] and "data.root=" in lines[0]


def test_choosing_an_optimiser_brings_its_own_rate():
    assert compose("train", ["task=simclr", "data.root=x", "optimizer=adamw"])["optimizer"]["lr"] == 0.001


@pytest.mark.parametrize(
    "path", ["a b/é,x", "2024", "[old]/a=b", "it's (1)", 'say "x"', "back\\slash\\", "true", "${x}", "a\\${seed}"]
)
def test_paths_are_not_read_as_syntax(path):
    config = compose("train", ["task=simclr", f"data.root={path}", f"run.dir={path}", f"model.weights={path}"])
    assert config["data"]["root"] == config["run"]["dir"] == config["model"]["weights"] == path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["task=simclr"]),
        (["task=simclrr"], ["Did you mean simclr"]),
        (["recipe=simclr/demos"], ["simclr/demo"]),
        (["recipe=simclr/original"], ["data.root"]),
        (["task=imagenet", "recipe=simclr/demo"], ["recipe=simclr/demo", "task=imagenet"]),
        ([*SIMCLR, "data.batchsize=4"], ["data.batchsize", "Did you mean batch_size"]),
        ([*SIMCLR, "lr=4"], ["Did you mean optimizer.lr"]),
        ([*SIMCLR, "+model.temprature=4"], ["Did you mean temperature"]),
        ([*SIMCLR, "data.batch_size=0"], ["data.batch_size=0"]),
        ([*SIMCLR, "optimizer.name=adamm"], ["optimizer.name", "adamw"]),
        ([*SIMCLR, "optimizer.lr=0.1,0.2"], ["--multirun"]),
        ([*SIMCLR, "trainer.max_epochs=many"], ["trainer.max_epochs"]),
        ([*SIMCLR, "trainer.max_epoch=3"], ["trainer.max_epoch", "Did you mean max_epochs"]),
        ([*SIMCLR, "run.dri=x"], ["run.dri", "Did you mean dir"]),
        *(
            ([*SIMCLR, f"trainer.{setting}"], [setting.partition("=")[0], "no effect"])
            for setting in ("default_root_dir=x", "use_distributed_sampler=false", "limit_predict_batches=1")
        ),
        ([*SIMCLR, "trainer.precision=17"], ["Precision"]),
        ([*SIMCLR, "trainer.devices=5"], ["data.batch_size=12", "5 devices", "10 or 15"]),
        ([*SIMCLR, "data.root=emtpy"], ["emtpy", "does not exist", "Did you mean empty"]),
        ([*SIMCLR, "data.root=empty"], ["no images", "empty"]),
        ([*SIMCLR, "data.root=my", "photos"], ["photos", "key=value"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(arguments, words):
    Path("empty").mkdir()
    assert run("train", *arguments).refused(*words).text.count("Error") == 1
    assert not Path("runs").exists()


def test_garbage_collection_pauses_only_while_a_program_imports():
    script = """if True:
        import gc
        from project.cli import console
        with console.program():
            paused = not gc.isenabled()
            console.imports_done()
            print(paused, gc.isenabled(), gc.get_freeze_count() > 0)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True"] * 3


def test_a_programs_last_words_are_its_own():
    script = """if True:
        from project.cli import console
        with console.program():
            import atexit, sys, torch._dynamo
            console.imports_done()
            atexit.register(print, "exit handler", file=sys.stderr)
            raise ValueError("a fault")
    """
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert lines[-2:] == ["ValueError: a fault", "exit handler"]


def test_help_and_mistakes_do_not_import_torch():
    script = """if True:
        import runpy, sys
        for program, argument in [("train", "task=x"), *((p, "--help") for p in sys.argv[1:])]:
            sys.argv = [program, argument]
            try:
                runpy.run_module(f"project.{program}", run_name="__main__")
            except SystemExit as exit:
                assert (exit.code or 0) == (2 if argument == "task=x" else 0)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, "train", "evaluate", "predict", "export", "convert"], check=True)


def test_python_builds_what_the_command_line_does():
    run("train", *SIMCLR, "run.dir=command").succeeded()
    model, data, trainer = project.build(*SIMCLR, "run.dir=python")
    trainer.fit(model, data)
    assert metrics("python") == metrics("command") == model.scores


def test_runs_started_in_one_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("project.engine.builder.time.strftime", lambda layout: "now")
    assert [project.build(*SIMCLR).trainer.folder.path.name for _ in range(2)] == ["now", "now-2"]


def test_a_users_config_folder():
    write_photos("photos", 30)
    Path("mine/recipe/simclr").mkdir(parents=True)
    recipe = (
        "# @package _global_\ndefaults:\n  - /recipe/simclr/demo\ndata:\n  root: photos\ntrainer:\n  max_steps: 1\n"
    )
    Path("mine/recipe/simclr/own.yaml").write_text(recipe)
    assert "29 training and 1 validation" in run("train", "recipe=simclr/own", "--config-dir", "mine").succeeded().text
    assert len(project.build("recipe=simclr/own", config_dir="mine").data.training) == 29
    Path("mine/recipe/simclr/bare.yaml").write_text("data:\n  root: photos\n")
    run("train", "task=simclr", "recipe=simclr/bare", "--config-dir", "mine").refused("@package _global_")
    Path("mine/recipe/simclr/demo.yaml").write_text(recipe)
    with pytest.raises(UserError, match="Rename it"):
        project.build("recipe=simclr/own", config_dir="mine")
