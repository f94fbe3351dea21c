"""`runs.py tag` and `note`. Neither is part of the experiment, and a live run takes both."""

from pathlib import Path

from ..base.errors import require
from ..base.text import printable
from ..records.finding import find_folder, is_sweep, run_folders
from ..records.record import RUN_FILE, annotating
from ..records.redact import blank
from .show import readable_run


def _runs_of(name: str) -> list[Path]:
    """A sweep stands for each of its jobs."""
    folder = find_folder(name)
    jobs = run_folders(folder) if is_sweep(folder) else ()
    return [job for job in jobs if (job / RUN_FILE).exists()] or [readable_run(name).path]


def tag(name: str, tags: list[str], remove: bool) -> None:
    """Give a run, or each job of a sweep, tags for `list --filter tag=TAG`."""
    require(all(len(word.split()) == 1 for word in tags), "a tag is one word; for more, use `note`")
    for run in _runs_of(name):
        with annotating(run) as said:
            every = dict.fromkeys([*said["tags"], *tags])
            said["tags"] = [word for word in every if not (remove and word in tags)]
    print(printable(f"tags: {' '.join(said['tags']) or 'none'}"))


def note(name: str, words: list[str], clear: bool) -> None:
    """Add a note to a run, or to each job of a sweep."""
    require(words or clear, "give the note's text, or --clear")
    new = [blank(" ".join(words))] if any(words) else []
    for run in _runs_of(name):
        with annotating(run) as said:
            said["notes"] = new if clear else [*said["notes"], *new]
    print(printable("\n".join(said["notes"]) or "no notes"))
