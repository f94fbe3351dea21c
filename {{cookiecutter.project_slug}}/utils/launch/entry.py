"""Entry scripts: which one was started, and where its config is."""

import sys
from pathlib import Path

from ..base.files import CONFIGS, ROOT

INLINE = CONFIGS / "_inline"  # stands for the config of a script that has no YAML file
STARTER = "runs.py"  # the entry script of a job that `runs.py start` began
STARTS_ITS_OWN_JOB = "this script starts a job by itself; run it with `python`, not `runs.py start`"


def started_script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()


def name_in_project(script: Path) -> str:
    return script.relative_to(ROOT).as_posix() if script.is_relative_to(ROOT) else str(script)


def is_sweep() -> bool:
    return bool({"-m", "--multirun"} & {*sys.argv})


def config_called(name: str, script: Path) -> Path:
    """What `@experiment(name)` means: a YAML file beside the script, or else one in configs/."""
    name = name.removesuffix(".yaml")
    is_beside = (script.parent / f"{name}.yaml").is_file()
    return (script.parent if is_beside else ROOT / "configs") / name
