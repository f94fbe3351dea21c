"""Lets a script in a subfolder of a project import that project's modules.

Installing the project copies this file into the environment, where _project_root.txt has Python
run it at every start. It goes by the script's own place, so it ties the environment to no project,
and a script in a run's snapshot gets that snapshot.
"""

import os
import sys

PACKAGES = ("utils", "runkit")  # the machinery's name in a generated project, and after `install`


def is_a_project(folder: str) -> bool:
    marks = (os.path.join(folder, package, "callbacks.py") for package in PACKAGES)
    return os.path.isfile(os.path.join(folder, "runs.py")) and any(map(os.path.isfile, marks))


def add_to_path() -> None:
    script = getattr(sys, "argv", [""])[0]
    if not script.endswith(".py") or sys.flags.isolated:
        return
    start = folder = os.path.dirname(os.path.realpath(script))
    while not is_a_project(folder):
        # An environment may lie within a project, but its programs are not the project's.
        if folder in (os.path.dirname(folder), os.path.realpath(sys.prefix)):
            return
        folder = os.path.dirname(folder)
    if folder != start and folder not in sys.path:
        sys.path.insert(0, folder)  # Python then puts the script's own folder ahead of it
