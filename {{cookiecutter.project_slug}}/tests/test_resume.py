"""Guards your edits: each script, killed and resumed, must end as if it had never stopped.

TRAIN_ARGS="model=cnn" tries other settings, and TRAIN_ARGS="main.py --lr 0.1" another script alone.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from utils.base.files import ROOT
from utils.commands.check import NO_LOOP
from utils.records.code_files import code_files

# Such as `from utils import experiment` or `utils.get_run()`, outside a comment.
USES_A_RUN = r"^[^#\n]*\butils(\.job)?(\.| import .*)\b(experiment|get_run|execute)\b"


def imports(text, name):
    """As `import lab.loop`, `from loop import fit` or `from lab import loop` do lab/loop.py."""
    module = re.escape(Path(name).stem)
    package = re.escape(Path(name).parent.name or ".")
    forms = rf"(from|import) [\w.]*\b{module}|from (\.|[\w.]*{package}) import .*\b{module}"
    return re.search(rf"^\s*(?!from utils\b)({forms})\b", text, re.MULTILINE)


def scripts():
    """The files that use a run. One that is only a module gives way to the files that import it."""
    names = (name for name in code_files(ROOT, [], {}) if name.endswith(".py"))
    own = (name for name in names if not name.startswith(("utils/", "tests/")))
    texts = {name: (ROOT / name).read_text("utf-8", errors="replace") for name in own}
    found = [name for name, text in texts.items() if re.search(USES_A_RUN, text, re.MULTILINE)]
    for name in found:  # which grows on the way
        importers = [other for other in texts if other != name and imports(texts[other], name)]
        if importers and "__main__" not in texts[name]:
            found += [other for other in importers if other not in found]
        else:
            yield name


def commands():
    if arguments := shlex.split(os.environ.get("TRAIN_ARGS", "")):
        return [arguments]
    return [[script] for script in scripts()]


def test_there_is_a_script_to_guard():
    assert commands(), "no script has @experiment or uses get_run"


@pytest.mark.parametrize("command", commands(), ids=" ".join)
def test_a_killed_and_resumed_run_equals_a_straight_one(command):
    words = [sys.executable, "runs.py", "check", *command]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    lacks_an_extra = "pip install -e" in result.stderr
    if lacks_an_extra or NO_LOOP in result.stderr:
        pytest.skip(result.stderr)
    if result.returncode:
        pytest.fail(result.stderr, pytrace=False)
