"""Imports point one way: entry points, then tasks, then the engine, then the data layer."""

import ast
import re
from pathlib import Path

import pytest

import project

PACKAGE = Path(project.__file__).parent
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def reached(module, seen):
    for name in imports(module) - seen:
        seen.add(name)
        if name in MODULES:
            reached(name, seen)
    return seen


@pytest.mark.parametrize(
    "layer", ["data", "engine", "cli", *(f"tasks.{p.parent.name}" for p in PACKAGE.glob("tasks/*/module.py"))]
)
def test_direction(layer):
    allowed = (
        "compiling",
        "errors",
        "files",
        "resources",
        "signals",
        "data",
        layer,
        *(["engine"] if layer != "data" else []),
    )
    for module in (module for module in MODULES if module.startswith(f"project.{layer}.")):
        own = {name.removeprefix("project.") for name in imports(module) if name.startswith("project.")}
        assert all(name.startswith(allowed) for name in own), module


def test_networks_losses_and_metrics_know_no_framework():
    plain = [
        name for name in MODULES if any(word in name.rpartition(".")[2] for word in ("network", "loss", "metrics"))
    ]
    assert plain
    for module in plain:
        assert not {name.partition(".")[0] for name in reached(module, set())} & {"lightning", "hydra", "omegaconf"}, (
            module
        )


def test_only_one_file_uses_lightnings_private_parts():
    private = re.compile(r"\b(trainer|strategy|loop)\.(\w+\.)*_[a-z]|fit_loop|\._trainer\b|lightning\S* import .*\b_")
    users = [name for name, path in MODULES.items() if private.search(path.read_text())]
    assert users == ["project.engine.lightning_internals"]
