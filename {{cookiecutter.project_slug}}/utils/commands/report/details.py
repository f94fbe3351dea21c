"""What the report shows of one run: its samples, command and history, and why it did not finish."""

import base64
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...base.text import short_path, shorten
from ...launch.replay import resume_line, runs_line
from ...records.own_files import latest_files
from ...records.record import RunRecord
from ...records.redact import blank
from ...records.summary import Summary, describe_scores
from ..show import circumstances, code_difference, command_of, describe_files

MEDIA_BYTES = 30 << 20  # in all
MEDIA_EACH = 8  # the most of one name in one run
PICTURED = 30  # the first so many runs show their memory
PICTURE_BYTES = 3 << 20  # of the scripts' own pictures, in all
DIFF_LINES = 200
LOG_LINES = 40
LOG_LETTERS = 400_000  # in all
LOG_BYTES = 50_000  # of the end of train.log
FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+(?:\n    (.+))?', re.MULTILINE)
MACHINERY = Path(__file__).parents[2].name
NOT_THE_USERS = re.compile(rf"-packages[/\\]|[/\\]lib[/\\]python|[/\\]{MACHINERY}[/\\]|<")


def details_of(runs: Sequence[Summary], records: Mapping[str, RunRecord]) -> dict[str, Any]:
    """By path: `blocks` of text under their titles, `media` and `memory`."""
    details: dict[str, Any] = {
        run.path: {"blocks": {}, "media": [], "pictures": {}} for run in runs
    }
    code: dict[tuple[str, str], list[str]] = {}
    firsts: dict[object, RunRecord] = {}  # each run is set against the best of its experiment
    for number, summary in enumerate(run for run in runs if run.path in records):
        run = records[summary.path]
        first = firsts.setdefault((str(summary.settings["name"]), summary.settings["script"]), run)
        digest = first.attempt["source_digest"], run.attempt["source_digest"]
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
        files = sorted(latest_files(run.path).values())
        blocks["Its own files"] = describe_files(run, files)
        blocks["The end of its log"] = _last_lines(run, LOG_LETTERS // len(runs))
        memory = run.path / "memory.png"
        details[summary.path] = {
            "command": command_of(run.path),
            "blocks": {title: lines for title, lines in blocks.items() if lines},
            "media": _media(run.path, MEDIA_BYTES // len(runs)),
            "pictures": _own_pictures(run.path, files, PICTURE_BYTES // len(runs)),
            "memory": _encoded(memory) if number < PICTURED and memory.is_file() else None,
        }
    return details


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def _last_lines(run: RunRecord, letters: int) -> list[str]:
    lines = _end_of_log(run).splitlines()[-LOG_LINES:]
    lines = [shorten(re.sub(r"^\[[\d :-]+\] ", "", blank(line)), 300) for line in lines]
    while len(lines) > 1 and sum(map(len, lines)) > letters:
        del lines[0]
    return lines


def _own_pictures(run: Path, files: list[Path], allowance: int) -> dict[str, str]:
    """The last few that the script has saved, as far as there is room."""
    pictures = {}
    for file in [file for file in files if file.suffix == ".png"][-MEDIA_EACH:]:
        if (allowance := allowance - file.stat().st_size) >= 0:
            pictures[file.relative_to(run).as_posix()] = _encoded(file)
    return pictures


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


def trouble_of(run: Summary, record: RunRecord | None) -> dict[str, Any] | None:
    if record is None:
        return {"cause": run.problem}
    if run.status == "failed":
        return _failure(run, record)
    if run.status == "dropped":
        cause = f"Its sweep dropped it at step {run.step}, since other jobs scored better."
    elif run.status == "interrupted":
        cause = _why_it_stopped(run, _end_of_log(record))
    else:
        return None
    return {"cause": cause, "advice": "To continue it:", "command": resume_line(record.path)}


def _why_it_stopped(run: Summary, log: str) -> str:
    if found := re.findall(r"(?:stopped by \w+|paused) at step \d+", log):
        return f"It was {found[-1]}."
    return f"It ended at step {run.step} or later with no error, as a killed process does."


def _failure(run: Summary, record: RunRecord) -> dict[str, Any]:
    log = _end_of_log(record)
    cause = run.problem or "It failed; see train.log."
    if cause.startswith("training diverged"):
        return _divergence(run, cause, log)
    resume = runs_line("resume", record.path, "--current-code")
    return {
        "cause": cause,
        "where": _where(log, record.data["attempts"][-1]["cwd"]),
        "advice": "Once you have mended the cause:",
        "command": command_of(record.path) if record.never_trained else resume,
    }


def _divergence(run: Summary, cause: str, log: str) -> dict[str, Any]:
    """Losses are checked only now and then, so a run goes on for a while after a bad one."""
    found = re.search(r"at step (\d+)", cause)
    step = int(found[1]) if found else run.step
    if step != run.step:
        cause += f" The run noticed this, and ended, at step {run.step}."
    if fork := re.search(r"lower rate:\n(.+)", log):
        advice = "To go on from its last checkpoint with a lower rate:"
        command = fork[1]
    else:
        advice = "Give its command again, with a lower rate:"
        command = command_of(Path(run.path))
    return {"cause": cause, "hasDiverged": True, "step": step, "advice": advice, "command": command}


def _where(log: str, project: str) -> str | None:
    """The last traceback's innermost line of the user's own code, or else its innermost."""
    traceback = log.rpartition("Traceback (most recent call last):")[2]
    frames = [
        (re.sub(rf"^{re.escape(project)}[/\\]", "", file), line, code)
        for file, line, code in FRAME.findall(traceback)
    ]
    if not frames:
        return None
    own = [frame for frame in frames if not NOT_THE_USERS.search(f"/{frame[0]}")]
    file, line, code = (own or frames)[-1]
    return f"{file}, line {line}: {code}".removesuffix(": ")


def _end_of_log(record: RunRecord) -> str:
    """Of the last attempt alone."""
    path = record.path / "train.log"
    with suppress(OSError), path.open("rb") as file:
        began = record.data["attempts"][-1].get("log_start", 0)
        file.seek(max(began, path.stat().st_size - LOG_BYTES))
        return file.read().decode(errors="replace").replace("\r\n", "\n")
    return ""
