"""For the report: why a run did not finish, where in the code, and the command to give next."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..launch.replay import resume_line, runs_line
from ..records import RunRecord
from ..records.summary import Summary
from .inspection import command_of

LOG_BYTES = 50_000  # of the end of train.log
FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+(?:\n    (.+))?', re.MULTILINE)
MACHINERY = Path(__file__).parents[1].name
NOT_THE_USERS = re.compile(rf"-packages[/\\]|[/\\]lib[/\\]python|[/\\]{MACHINERY}[/\\]|<")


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
