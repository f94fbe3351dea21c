"""`runs.py show` and `diff`."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..base.errors import require
from ..base.files import MANIFEST, size_of
from ..base.text import format_duration, format_size, format_table, printable, short_path, shorten
from ..launch.replay import resume_line
from ..records.changes import changed_outside_code, outside_code
from ..records.curve import Curve
from ..records.curves import curves_of
from ..records.finding import find_run
from ..records.mending import config_was_edited
from ..records.own_files import latest_files
from ..records.provenance import differences, recorded_packages
from ..records.record import SPARE_MANIFEST, RunRecord, annotations, describe_fork, script_of
from ..records.redact import blank, blank_source, scrub
from ..records.snapshot import tampering
from ..records.summary import (
    describe_inexact,
    describe_scores,
    format_settings,
    summarize,
)
from .dependants import used_by, users_of

MOST_FILES = 12
HARDWARE = ("host", "cpu", "devices", "threads", "processes")
CHECKED = "this resume was checked: its first step was compared with the stopped attempt's"
NOT_CHECKED = "this resume was not checked: the stopped attempt left no step to compare with"


def readable_run(name: str) -> RunRecord:
    run = find_run(name)
    summary = summarize(run.path)
    require(summary.status != "damaged", f"{run.path}: {summary.problem}")
    return run


def command_of(run: Path) -> str:
    file = run / "command.sh"
    if not file.exists():
        return "-"
    return blank(file.read_text("utf-8", "replace").partition("\n")[2].strip())


def hardware_of(run: RunRecord) -> dict[str, object]:
    return {k: v for k, v in run.attempt.items() if k in HARDWARE} | run.attempt["versions"]


def _section(title: str, lines: Iterable[str]) -> None:
    print(printable("\n  ".join([title, *(list(lines) or ["the same"])])))


def _labels_and_links(run: RunRecord) -> list[tuple[str, str]]:
    said = annotations(run.path)
    facts = [("tags", " ".join(said["tags"]))] if said["tags"] else []
    facts += [("note", note) for note in said["notes"]]
    facts += [("reproduces", said["reproduces"])] if "reproduces" in said else []
    for entry in said["verdicts"]:
        where = ", ".join(filter(None, [entry["time"], entry["covered"], f"in {entry['run']}"]))
        facts.append(("reproduced", f"{entry['verdict'].upper()} ({where})"))
    facts += [("uses", f"{short_path(path)}, through {key}") for key, path in used_by(run).items()]
    users = (f"{short_path(use.user)}, through {use.how}" for use in users_of(run.path))
    return facts + [("used by", user) for user in dict.fromkeys(users)]


def describe_files(run: RunRecord, files: Sequence[Path]) -> list[str]:
    lines = [f"{file.relative_to(run.path)} ({format_size(size_of(file))})" for file in files]
    more = [f"and {len(lines) - MOST_FILES:,} more"] if len(lines) > MOST_FILES else []
    return lines[:MOST_FILES] + more


def describe_found(curves: Sequence[Curve]) -> list[str]:
    """The scores that the script did not report: their last values, and where each was read."""
    table = [
        [
            one.name,
            one.last,
            f"at {one.axis} {one.steps[-1]:g}",
            f"from: {shorten(one.source, 120)}",
        ]
        for one in curves
        if not one.reported_as
    ]
    return format_table(table).splitlines()


def _as_json(run: RunRecord) -> str:
    curves = curves_of(run)
    about = {
        one.name: {"axis": one.axis, "last_step": one.steps[-1], "points": len(one.steps)}
        | {"source": one.source}
        for one in curves
    }
    facts = summarize(run.path).public() | {"command": command_of(run.path)}
    facts |= {"scores": {curve.name: curve.last for curve in curves}, "curves": about}
    return json.dumps(facts, indent=1, default=str)


def show(name: str, as_json: bool = False) -> None:
    """One run: its scores, command, attempts and settings."""
    run = readable_run(name)
    if as_json:
        print(_as_json(run))
        return
    data = run.data
    facts: list[tuple[str, object]] = [("run", short_path(run.path)), ("name", run.short_name)]
    facts += [("status", "dropped by its sweep" if run.was_dropped else run.status)]
    facts += _labels_and_links(run)
    facts += [("inexact", reason) for reason in describe_inexact(run)]
    facts += [("finding", finding) for finding in data.get("findings", ())]
    forks = {attempt["start_step"]: attempt for attempt in data["attempts"] if "fork" in attempt}
    facts += [("lineage", describe_fork(attempt)) for attempt in forks.values()]
    facts += [("error", data["error"])] if "error" in data else []
    if run.has_loop:
        facts.append(("step", f"{summarize(run.path).step} of {data.get('total_steps') or '?'}"))
    facts += [("best step", data["best"]["step"])] if data["best"].get("step") else []
    facts += describe_scores(run).items()
    facts += [("caveat", caveat) for caveat in data.get("caveats", ())]
    facts += [("since then", change) for change in changed_outside_code(run)]
    if config_was_edited(run):
        facts.append(("since then", "config.yaml was edited"))
    facts += [
        ("file", line) for line in describe_files(run, sorted(latest_files(run.path).values()))
    ]
    facts += [("command", command_of(run.path))]
    if run.status in ("interrupted", "failed"):
        facts += [("continue", resume_line(run.path))]
    print(blank(format_table(facts)))
    if found := describe_found([] if run.has_data_info else curves_of(run)):
        _section("\nlast scores, as the script printed them or wrote them for TensorBoard", found)
    started = (a for a in data["attempts"] if not a.get("fork", {}).get("is_pending"))
    for number, attempt in enumerate(started, start=1):
        git = attempt["git"]
        problems = tampering(
            run.path / attempt["source"], attempt["source_digest"], attempt.get("used", ())
        )
        problems += [f"not the {name} that ran" for name in attempt.get("strayed", ())]
        commit = f"commit {git['commit'][:10]} on {git['branch']}" if git else "no git"
        duration = format_duration(attempt["seconds"])
        devices = ", ".join(attempt["devices"])
        lines = [
            f"{attempt['time']}, {duration}, from step {attempt['start_step']}",
            f"{attempt['host']}: {devices}; torch {attempt['versions']['torch']}",
            f"{attempt['source']}/ ({'; '.join(problems) or 'intact'}), {commit}"
            + (", with uncommitted changes" if git and git["dirty"] else ""),
            *(f"not in the snapshot: {name} ({why})" for name, why in attempt["skipped"].items()),
            *(f"imported from {entry['file']}" for entry in attempt.get("outside", {}).values()),
            *(f"{name} at revision {commit}" for name, commit in attempt.get("hub", {}).items()),
        ]
        if in_force := attempt.get("in_force"):
            lines.append(f"in force: {format_settings(in_force)}")
        if attempt["start_step"] and not attempt.get("false_start") and "fork" not in attempt:
            lines.append(CHECKED if attempt.get("checked") else NOT_CHECKED)
        lines += [f"inexact: {reason}" for reason in attempt.get("inexact", ())]
        lines += attempt["changes"] + ([attempt["error"]] if "error" in attempt else [])
        remark = " (trained no step)" if attempt.get("false_start") else ""
        _section(f"\nattempt {number}{remark}", blank(lines))
    _section("\nsettings", (format_settings({k: v}) for k, v in scrub(run.settings).items()))


def _code(run: RunRecord) -> dict[str, bytes]:
    source = run.path / run.attempt["source"]
    files = (p for p in source.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    own = (p for p in files if p.name not in (MANIFEST, SPARE_MANIFEST, "_template.json"))
    return {p.relative_to(source).as_posix(): p.read_bytes() for p in own}


def code_difference(first: RunRecord, second: RunRecord) -> list[str]:
    old = _code(first)
    new = _code(second)
    scripts = [run.settings.get("script", script_of(run.attempt)) for run in (first, second)]
    pairs = [(name, name) for name in sorted(differences(old, new))]
    lines = []
    if scripts[0] != scripts[1]:  # both may lie unchanged in both snapshots
        lines.append(f"script: {scripts[0]} -> {scripts[1]}")
        pairs[:0] = [(scripts[0], scripts[1])] if old.get(scripts[0]) != new.get(scripts[1]) else []
    for name, other in pairs:
        texts = blank_source(name, old.get(name, b"")), blank_source(other, new.get(other, b""))
        a, b = (text.decode(errors="replace").splitlines() for text in texts)
        diff = difflib.unified_diff(a, b, f"a/{name}", f"b/{other}", n=2, lineterm="")
        lines += list(diff) or [f"{name} differs only in a secret, in line ends or in being there"]
    return lines


def circumstances(first: RunRecord, second: RunRecord) -> dict[str, list[str]]:
    """What differs between two runs, apart from their config and code."""
    pairs: dict[str, tuple[Mapping[str, object], Mapping[str, object]]] = {
        "packages": (recorded_packages(first.path), recorded_packages(second.path)),
        "data": (first.attempt["inputs"], second.attempt["inputs"]),
        "hub revisions": (first.attempt.get("hub", {}), second.attempt.get("hub", {})),
        "hardware": (hardware_of(first), hardware_of(second)),
    }
    found = {title: list(differences(*pair).values()) for title, pair in pairs.items()}
    old = outside_code(first)
    new = outside_code(second)
    edited = [name for name in old if name in new and old[name]["digest"] != new[name]["digest"]]
    return found | {"outside code": [f"{new[name]['file']} has changed" for name in edited]}


def diff(first: str, second: str) -> None:
    """What differs between two runs: config, code, packages, data and hardware."""
    a = readable_run(first)
    b = readable_run(second)
    _section("config", differences(scrub(a.settings), scrub(b.settings)).values())
    _section("code", code_difference(a, b))
    for title, lines in circumstances(a, b).items():
        _section(title, lines)
