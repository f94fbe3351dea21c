"""`runs.py export`: one zip with some runs, the code that they used, and nothing about you."""

import getpass
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import MANIFEST, PACKAGE, ROOT, atomic_open, size_of
from ..base.text import format_size, printable, shell_line, short_path
from ..launch.replay import verified_source
from ..records import RUN_FILE, Attempt, RunRecord, default_outputs
from ..records._pristine import COMMANDS, known_marks, own_among
from ..records.checkpoint_file import read_checkpoint
from ..records.ranking import best_first, group_runs, verdicts
from ..records.record import read_manifest, script_of
from ..records.redact import scrub
from ..records.snapshot import Snapshot
from .listing import select
from .tables import paper_table

TEXTS = (
    "config.yaml command.sh requirements.txt data.json notes.json train.log .hydra/* media/*.txt"
)
AS_THEY_ARE = "metrics.jsonl memory.csv *.png media/*.png"
README = """\
# {count} exported run(s)

{table}

Each folder in `outputs/` is one run, with its settings, scores and checkpoints. Its `source/` holds
the code that it used. From this folder, install the packages of one run, and then check any:

```sh
pip install -r {first}/requirements.txt
{commands}
```

`reproduce` trains again, and compares every bit. That needs the same kind of hardware. The same
`runs.py` has `list`, `show` and `report` too. It runs the code in these folders, so use it only if
you trust their source.
{data}"""
DATA = """
The data is not included. Put it at these paths, or give `KEY=PATH` after the command.

"""
Clean = Callable[[str], str]


def export(places: list[str], filters: list[str], output: Path) -> None:
    """Write one zip with these runs, the code that they used, a table and a README."""
    require(output.suffix == ".zip", "give -o a name that ends in .zip")
    summaries = [run for run in select(places, filters) if run.status != "damaged"]
    require(summaries, f"there are no runs in {', '.join(places)}")
    live = [run.path for run in summaries if run.status == "running"]
    require(not live, f"{', '.join(live)} is still running; export it afterwards")
    runs = {f"outputs/{run.short_name}": RunRecord.read(Path(run.path)) for run in summaries}
    groups = best_first(group_runs(summaries))
    table = paper_table(groups, "markdown", verdicts(groups))
    clean = _cleaner(runs)
    with atomic_open(output) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for place, run in runs.items():
            _add_run(archive, place, run, clean)
        archive.writestr("README.md", clean(_readme(runs, table)))
    size = format_size(size_of(output))
    print(printable(f"exported {len(runs)} run(s) to {short_path(output)}, {size}"))


def _cleaner(runs: dict[str, RunRecord]) -> Clean:
    """Paths become relative to the zip's top, or to the home folder."""
    attempts = [(place, a) for place, run in runs.items() for a in run.data["attempts"]]
    folders = {str(run.path): place for place, run in runs.items()}
    folders |= {
        short_path(run.path): place for place, run in runs.items() if "/" in short_path(run.path)
    }
    folders |= {a["folder"]: place for place, a in attempts if "folder" in a}
    tops = [str(ROOT), str(default_outputs().parent), *(attempt["cwd"] for _, attempt in attempts)]
    folders = {str(Path.home()): "~"} | dict.fromkeys(tops, ".") | folders
    folders = {old: new for old, new in folders.items() if len(old) > 1}  # but not / itself
    paths = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    hosts = {a["host"] for _, a in attempts if len(a["host"]) > 3}  # a shorter one is any word
    user = re.escape(getpass.getuser())

    def clean(text: str) -> str:
        text = re.sub(
            rf"(?<![\w/.])({paths})(?![\w-])|(?<=//)({paths})(?![\w-])",
            lambda m: folders[m[0]],
            text,
        )
        text = re.sub(rf"(?<=[/\\]){user}(?=[/\\])|\b{user}(?=@)", "USER", scrub(text))
        for host in sorted(hosts, key=len, reverse=True):
            text = re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
        return text

    return clean


def _cleaned(value: Any, clean: Clean) -> Any:
    if isinstance(value, dict):
        return {clean(key): _cleaned(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value


def _add_run(archive: zipfile.ZipFile, place: str, run: RunRecord, clean: Clean) -> None:
    attempts = [*run.sound_attempts][::-1] or [run.attempt]
    exported: list[Any] = []
    with tempfile.TemporaryDirectory() as scratch:
        for attempt in attempts:
            sharing = [other for other in attempts if other["source"] == attempt["source"]]
            facts = _used_code(run, sharing, clean).store(Path(scratch), exported)
            exported.append(_cleaned(attempt, clean) | facts | {"host": "HOST"})
        for file in sorted(Path(scratch).rglob("*")):
            archive.write(file, f"{place}/{file.relative_to(scratch).as_posix()}")
    record = _cleaned(run.data, clean) | {"attempts": exported}
    archive.writestr(f"{place}/{RUN_FILE}", json.dumps(record, indent=1))
    for pattern in TEXTS.split():
        for file in run.path.glob(pattern):
            text = clean(file.read_text("utf-8", "replace"))
            archive.writestr(f"{place}/{file.relative_to(run.path).as_posix()}", text)
    plain = (file for pattern in AS_THEY_ARE.split() for file in run.path.glob(pattern))
    for file in [*plain, *_checkpoints(run)]:
        archive.write(file, f"{place}/{file.relative_to(run.path).as_posix()}", zipfile.ZIP_STORED)


def _checkpoints(run: RunRecord) -> Iterator[Path]:
    """The best, the last, and those that a resume needs. The first command restores the links."""
    for last in run.checkpoint_steps()[-1:]:
        saved = read_checkpoint(run.step_file(last), hash_tensors=False)
        steps = {last, run.data["best"].get("step") or last}
        for step in sorted(steps.union(saved.get("run.place", {}).get("kept", ()))):
            files = run.step_file(step), run.step_file(step, "scored")
            yield from (file for file in files if file.exists())


def _used_code(run: RunRecord, attempts: Sequence[Attempt], clean: Clean) -> Snapshot:
    """Without git's diff and the list of skipped files, which would name the drafts."""
    source = verified_source(run.path, attempts[0])
    hashes = read_manifest(source)["files"]
    names, own = [name for name in hashes if (source / name).exists()], own_among(hashes, source)
    if all("used" in attempt for attempt in attempts):
        used = {name for attempt in attempts for name in attempt["used"]}
        used |= {*known_marks(source), *COMMANDS, "configs/keys.yaml", "readers/stored.py"}
        used |= {script_of(attempt) for attempt in attempts}
        names = [name for name in names if name in used or name.startswith(f"{PACKAGE}/configs/")]
    else:
        print(
            printable(f"{short_path(run.path)} has no record of its imports, so all its code goes")
        )
    snapshot = Snapshot()
    for name in (name for name in names if name != MANIFEST):
        data = snapshot.files[name] = (source / name).read_bytes()
        is_own_code = name.endswith(".py") and name in own  # a host may be named like ours
        if is_own_code or name.endswith((".yaml", ".json", ".toml", ".md", ".txt")):
            text = data.decode(errors="surrogateescape")
            snapshot.files[name] = clean(text).encode(errors="surrogateescape")
        if snapshot.files[name] != data and not name.startswith(f"{PACKAGE}/"):
            print(printable(f"a path, name or secret was taken out of {name}; check that it works"))
        if os.access(source / name, os.X_OK):
            snapshot.executable.add(name)
    return snapshot


def _readme(runs: dict[str, RunRecord], table: str) -> str:
    lines = (
        shell_line(["python", f"{place}/source/runs.py", "reproduce", place]) for place in runs
    )
    inputs = {
        f"- `{key}`: `{run.settings.get(key, key)}`, with the fingerprint {fingerprint}\n"
        for run in runs.values()
        for key, fingerprint in run.attempt["inputs"].items()
        if key != "items"
    }
    data = DATA + "".join(sorted(inputs)) if inputs else ""
    first, commands = next(iter(runs)), "\n".join(lines)
    return README.format(count=len(runs), table=table, first=first, commands=commands, data=data)
