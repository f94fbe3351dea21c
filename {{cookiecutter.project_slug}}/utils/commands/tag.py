"""`runs.py tag` and `note`. Neither is part of the experiment, and a live run takes both."""

from ..base.errors import require
from ..base.text import printable
from ..records.record import annotating
from ..records.redact import blank
from .show import readable_run


def tag(name: str, tags: list[str], remove: bool) -> None:
    """Give a run tags, for `list --filter tag=TAG`."""
    require(all(len(word.split()) == 1 for word in tags), "a tag is one word; for more, use `note`")
    with annotating(readable_run(name).path) as said:
        every = dict.fromkeys([*said["tags"], *tags])
        said["tags"] = [word for word in every if not (remove and word in tags)]
    print(printable(f"tags: {' '.join(said['tags']) or 'none'}"))


def note(name: str, words: list[str], clear: bool) -> None:
    """Add a note to a run."""
    require(words or clear, "give the note's text, or --clear")
    with annotating(readable_run(name).path) as said:
        said["notes"] = [*([] if clear else said["notes"]), *filter(None, [blank(" ".join(words))])]
    print(printable("\n".join(said["notes"]) or "no notes"))
