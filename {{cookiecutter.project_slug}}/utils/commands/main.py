"""List, compare, continue and check runs. RUN is a run's folder or short name, or `latest`.

start runs any script as a job. resume, fork and reproduce run the code in a folder.
The other commands only read it. In a notebook, `from runs import load_run` gives a run's model,
config and history.
"""

import argparse
import io
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..base.errors import plain_errors
from ..launch.replay import TRUST
from . import (
    check,
    compare,
    doctor,
    export,
    fork,
    install,
    listing,
    reproduce,
    resume,
    show,
    start,
    tag,
    tidy,
    update,
)
from .report import page


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., None]) -> argparse.ArgumentParser:
        about = action.__doc__ or ""
        sub = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        sub.set_defaults(action=action)
        return sub

    def selecting(sub: argparse.ArgumentParser, what: str = "FOLDER") -> argparse.ArgumentParser:
        sub.add_argument("places", nargs="*", metavar=what, help="runs, sweeps or other folders")
        sub.add_argument(
            "--filter",
            dest="filters",
            action="append",
            default=[],
            metavar="TEST",
            help="such as tag=paper, 'name=pi*', 'score>95' or 'started>2026-01-31'",
        )
        return sub

    def ranking(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument(
            "--by", metavar="SCORE", help="rank by its last value; `show` has the names"
        )
        sub.add_argument("--best", action="store_true", help="by its best value instead")
        sub.add_argument("--mode", choices=("max", "min"), help="where its name does not tell")
        return sub

    command("start", start.start).usage = start.USAGE  # `main` hands it its words
    command("check", check.check).usage = check.USAGE  # likewise

    sub = ranking(selecting(command("list", listing.list_runs)))
    sub.add_argument(
        "--sort", metavar="KEY", help="score or test (best first), started, size, or any setting"
    )
    sub.add_argument("--reverse", action="store_true", help="turn the order round")
    sub.add_argument("--group", action="store_true", help="rank settings over seeds and folds")
    form = sub.add_mutually_exclusive_group()
    for name in ("json", "csv", "latex", "markdown"):
        form.add_argument(f"--{name}", dest="form", action="store_const", const=name)

    sub = command("show", show.show)
    sub.add_argument("name", metavar="RUN")
    sub.add_argument("--json", dest="as_json", action="store_true", help="for programs")

    sub = selecting(command("compare", compare.compare), "RUN")
    sub.add_argument(
        "--score", dest="scores", action="append", default=[], metavar="NAME", help="draw only this"
    )
    sub.add_argument("-o", "--output", type=Path, help="a PDF, SVG or PNG (outputs/compare.png)")

    sub = command("diff", show.diff)
    sub.add_argument("first", metavar="A")
    sub.add_argument("second", metavar="B")

    def continuing(
        sub: argparse.ArgumentParser, what: str, example: str
    ) -> argparse.ArgumentParser:
        sub.epilog = f"A script that `start` ran takes its own flags here too. {TRUST}"
        sub.add_argument("name", metavar="RUN", help=what)
        sub.add_argument("overrides", nargs="*", metavar="key=value", help=f"such as {example}")
        sub.add_argument("--current-code", action="store_true", help="today's code, not the run's")
        sub.add_argument(
            "--inexact", action="store_true", help="go on where it would stop, and mark the run"
        )
        sub.add_argument(
            "--processes", type=int, metavar="N", help="instead of the recorded number"
        )
        return sub

    continuing(command("resume", resume.resume), "a run, or a sweep", "epochs=50")

    sub = continuing(command("fork", fork.fork), "the parent", "optimizer.lr=1e-4")
    sub.add_argument("--step", type=int, metavar="N", help="of a kept checkpoint (the last)")

    sub = command("reproduce", reproduce.reproduce)
    sub.epilog = TRUST
    sub.add_argument("--quick", action="store_true", help="only from an earlier checkpoint on")
    sub.add_argument("name", metavar="RUN")
    sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as a moved data.path")

    sub = ranking(selecting(command("report", page.write_report)))
    sub.add_argument("-o", "--output", type=Path, help="the page (outputs/report.html)")
    sub.add_argument("--watch", action="store_true", help="keep it up with the live runs")

    sub = command("tag", tag.tag)
    sub.add_argument("name", metavar="RUN")
    sub.add_argument("tags", nargs="+", metavar="TAG")
    sub.add_argument("--remove", action="store_true", help="take these tags away")

    sub = command("note", tag.note)
    sub.add_argument("name", metavar="RUN")
    sub.add_argument("words", nargs="*", metavar="TEXT")
    sub.add_argument("--clear", action="store_true", help="take its earlier notes away")

    for action in (tidy.delete, tidy.prune):
        sub = selecting(command(action.__name__, action), "RUN")
        sub.add_argument("--yes", action="store_true", help="do not ask")
        sub.add_argument("--dry-run", action="store_true", help="show what would go, and stop")

    sub = selecting(command("export", export.export), "RUN")
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.zip")

    sub = command("doctor", doctor.doctor)
    sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as device=cuda:1")
    sub.add_argument("--folder", type=Path, help="whose filesystem to check (outputs/)")

    sub = command("install", install.install)
    sub.add_argument("repository", type=Path, metavar="REPO", help="its top folder")

    sub = command("update", update.update)
    kinds = "a path, a git URL or gh:ORG/NAME; by default, where the machinery came from"
    sub.add_argument("template", nargs="?", metavar="TEMPLATE", help=kinds)
    sub.add_argument("--yes", action="store_true", help="do not ask")
    sub.add_argument("--dry-run", action="store_true", help="say what would change, and stop")
    sub.add_argument("--project", type=Path, metavar="DIR", help="update that one, and not this")
    return parser


def _split_off_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, and the script's: each unknown flag with its values, and all that follows --."""
    known = [
        "-h",
        "--help",
        "--current-code",
        "--inexact",
        "--processes",
        *(["--step"] if "fork" in words[:1] else []),
    ]
    ours: list[str] = []
    theirs: list[str] = []
    is_theirs = False
    for place, word in enumerate(words):
        if word == "--":
            return ours, theirs + words[place + 1 :]
        if re.match(r"--?[^\W\d]", word):
            is_theirs = not any(flag.startswith(word.partition("=")[0]) for flag in known)
        elif re.match(r"[+~]*[\w.]+=", word):
            is_theirs = False
        (theirs if is_theirs else ours).append(word)
    return ours, theirs


def main() -> None:
    words = sys.argv[1:]
    flags: list[str] = []
    with plain_errors():
        if words[:1] == ["start"] and words[1:] not in (["-h"], ["--help"]):
            return start.start(words[1:])
        if words[:1] == ["check"] and words[1:] not in (["-h"], ["--help"]):
            return check.check(words[1:])
        if any(word.startswith("start.script=") for word in words) and not words[0].isalpha():
            return start.start_as_job()  # a replay
    if words[:1] in (["resume"], ["fork"]):
        words, flags = _split_off_flags(words)
    parser = make_parser()
    arguments, rest = parser.parse_known_args(words)
    options: dict[str, Any] = vars(arguments) | ({"flags": flags} if flags else {})
    if rest:  # argparse takes no positional after a flag
        if "overrides" not in options or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options["overrides"] += rest
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is not an error
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take every letter
        sys.stdout.reconfigure(errors="backslashreplace")
    with plain_errors():
        options.pop("action")(**options)
