"""Every task's smallest run, for the tests that hold for all of them."""

import importlib
from pathlib import Path

import pytest

TINY, PREDICT, HABITS, DATA_SETS = {}, {}, {}, {}
for _file in sorted(Path(__file__).parent.glob("tasks/*/tiny.py")):
    _module = importlib.import_module(f"tests.tasks.{_file.parent.name}.tiny")
    TINY |= _module.TINY
    PREDICT |= _module.PREDICT
    HABITS |= _module.HABITS
    DATA_SETS |= _module.DATA_SETS

each_task = pytest.mark.parametrize("task", TINY)
