"""Running the documented examples, as a reader would, one page to a folder."""

import os
import re
import subprocess
from pathlib import Path

from tests.support import write_photos

ROOT = Path(__file__).parents[1]

# `python`, with training and scoring cut short.
SHIM = """#!/bin/bash
case "$2" in
  project.train) exec {python} "$@" trainer.limit_train_batches=1 trainer.limit_val_batches=1 trainer.max_steps=3 ;;
  project.evaluate) exec {python} "$@" trainer.limit_val_batches=1 ;;
esac
exec {python} "$@"
"""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def shell(script, python):
    Path("bin").mkdir(exist_ok=True)
    Path("bin/python").write_text(SHIM.format(python=python))
    Path("bin/python").chmod(0o755)
    environment = os.environ | {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, script + done.stdout + done.stderr
    return done.stdout + done.stderr


def run_page(page, python):
    """Run the `bash` and `python` blocks, and save any block whose opening comment names a file. Return the output."""
    write_photos(".", 1, name="photo.jpg")
    output = ""
    for language, text in blocks(page):
        if named := re.match(r"(?:# @package.*\n)?# (\S+\.(py|yaml))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        elif language == "python":
            Path("example.py").write_text(text)
            output += shell("python example.py", python)
        elif language == "bash":
            output += shell(text, python)
    return output
