"""From a command line to a job."""

from collections.abc import Callable


def launch(main: Callable[[], object]) -> None:
    from utils.launch.main import launch

    launch(main)


import sys

if getattr(sys.modules["__main__"], "__file__", "").endswith("train.py"):
    import utils.launch.main  # noqa: F401
