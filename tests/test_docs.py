import re
import shlex
import sys

import pytest

from project.cli.config import compose
from tests.examples import ROOT, blocks, run_page

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if {"bash", "python"} & {kind for kind, _ in blocks(page)}])
def test_examples_run(page):
    assert "Traceback" not in run_page(page, sys.executable)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(f"tests/released/{path.name}" for path in ROOT.glob("tests/released/*.md")))
def test_the_released_examples_run_unchanged(page):
    assert "Traceback" not in run_page(page, sys.executable)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_and_commands_compose(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(link).exists(), link
    text = "".join(text for language, text in blocks(page) if language == "sh").replace("\\\n", " ")
    for program, arguments in re.findall(r"-m project\.(train|evaluate) (.*)", text):
        assert compose(program, [word for word in shlex.split(arguments, comments=True) if "=" in word])["run"]
