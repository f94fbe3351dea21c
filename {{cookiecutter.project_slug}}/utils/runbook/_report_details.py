"""What the report shows when a run is opened: its samples, its command and its history."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base.text import short_path
from ..records import RunRecord
from ..records.redact import blank
from ..records.summary import Summary, describe_scores
from .inspection import circumstances, code_difference, command_of

MEDIA_BYTES = 30 << 20  # in all
MEDIA_EACH = 8  # the most of one name in one run
PICTURED = 30  # the first so many runs show their memory
DIFF_LINES = 200


def details_of(runs: Sequence[Summary], records: Mapping[str, RunRecord]) -> dict[str, Any]:
    """By path: `blocks` of text under their titles, `media` and `memory`."""
    details: dict[str, Any] = {run.path: {"blocks": {}, "media": []} for run in runs}
    code: dict[str, list[str]] = {}
    for number, summary in enumerate(run for run in runs if run.path in records):
        run = records[summary.path]
        first = records[runs[0].path]
        digest = run.attempt["source_digest"]
        if digest not in code:
            code[digest] = code_difference(first, run)
            if len(code[digest]) > DIFF_LINES:
                code[digest][DIFF_LINES:] = ["... see `runs.py diff`"]
        blocks = {
            "Inexact": summary.inexact,
            "A resume would lose": run.data.get("findings", []),
            "Scores": [f"{split}: {text}" for split, text in describe_scores(run).items()],
            "Caveats": run.data.get("caveats", []),
            "Changed between attempts": [t for a in run.data["attempts"] for t in a["changes"]],
        }
        blocks = blank(blocks)
        for title, lines in ({"code": code[digest]} | circumstances(first, run)).items():
            blocks[f"{title.capitalize()}, against {short_path(first.path)}"] = lines
        memory = run.path / "memory.png"
        details[summary.path] = {
            "command": command_of(run.path),
            "blocks": {title: lines for title, lines in blocks.items() if lines},
            "media": _media(run.path, MEDIA_BYTES // len(runs)),
            "memory": _encoded(memory) if number < PICTURED and memory.is_file() else None,
        }
    return details


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def _media(run: Path, allowance: int) -> list[dict[str, Any]]:
    """The last file of each name, then earlier ones at even gaps, as far as there is room."""
    by_name = defaultdict(list)
    for file in sorted([*run.glob("media/*.png"), *run.glob("media/*.txt")], reverse=True):
        by_name[file.stem.rpartition("_")[0]].append(file)
    spaced = (files[:: -(-len(files) // MEDIA_EACH)] for files in by_name.values())
    shown = set()
    for _, file in sorted(pair for files in spaced for pair in enumerate(files)):
        if file.stat().st_size <= allowance:
            allowance -= file.stat().st_size
            shown.add(file)
    return [
        {"name": name, "saved": len(files), "shown": [_item(f) for f in files[::-1] if f in shown]}
        for name, files in sorted(by_name.items())
    ]


def _item(file: Path) -> dict[str, str]:
    step = file.stem.rpartition("_")[2].lstrip("0") or "0"
    if file.suffix == ".png":
        return {"step": step, "image": _encoded(file)}
    return {"step": step, "text": blank(file.read_text("utf-8", "replace"))}
