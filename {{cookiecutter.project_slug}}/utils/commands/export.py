"""`runs.py export`: one zip with some runs, the code that they used, and nothing about you."""

import getpass
import json
import os
import re
import stat
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import MANIFEST, PACKAGE, ROOT, atomic_open, size_of
from ..base.text import format_size, printable, shell_line, short_path
from ..launch.replay import verified_source
from ..records.checkpoint_file import read_checkpoint
from ..records.finding import default_outputs
from ..records.ranking import best_first, group_runs, verdicts
from ..records.record import RUN_FILE, Attempt, RunRecord, read_manifest, script_of
from ..records.redact import BLANK, STAND_IN, blank, blank_source, scrub, scrub_yaml
from ..records.snapshot import Snapshot
from ..records.template_files import COMMANDS, RECORD, known_marks, own_among
from ..records.written import WRITTEN_FILE, contents_of, is_machinery_file
from .listing import select
from .tables import paper_table

MAX_FILE_BYTES = 100 << 20  # for each file that a script wrote; checkpoints have no limit
TEXTS = ["config.yaml", "command.sh", "requirements.txt", "data.json", "notes.json", "train.log"]
TEXTS += [WRITTEN_FILE, ".hydra/*.yaml", "media/*.txt"]
AS_THEY_ARE = ["metrics.jsonl", "memory.csv", "memory.png", "curves.png", "media/*.png"]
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
{data}{remarks}"""
DATA = """
The data is not included. Put it at these paths, or give `KEY=PATH` after the command.

"""
REMARKS = f"""
These were left out or changed. If a run needs a secret, put yours in place of `{BLANK}`.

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
    anonymous = _anonymiser(runs)
    remarks: list[str] = []
    with atomic_open(output) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for place, run in runs.items():
            remarks += _add_run(archive, place, run, anonymous)
        archive.writestr("README.md", anonymous(blank(_readme(runs, table, remarks))))
    for remark in remarks:
        print(printable(remark))
    size = format_size(size_of(output))
    print(printable(f"exported {len(runs)} run(s) to {short_path(output)}, {size}"))


def _anonymiser(runs: dict[str, RunRecord]) -> Clean:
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
        text = re.sub(rf"(?<=[/\\]){user}(?=[/\\])|\b{user}(?=@)", "USER", text)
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


def _add_run(archive: zipfile.ZipFile, place: str, run: RunRecord, anonymous: Clean) -> list[str]:
    """Returns what the reader must be told."""

    def clean(text: str) -> str:
        return anonymous(blank(text))

    # An earlier release may have stored secrets. This finds them, and gives each its stand-in.
    config = json.dumps(scrub(run.config), default=str)
    for attempt in run.data["attempts"]:
        scrub({"args": attempt.get("parsed", {}), "typed": attempt["args"]})
    variables = sorted(set(STAND_IN.findall(config)))
    remarks = [f"{place} reads a secret from the variable {name}" for name in variables]

    attempts = [*run.sound_attempts][::-1] or [run.attempt]
    exported: list[Any] = []
    for attempt in attempts:
        sharing = [other for other in attempts if other["source"] == attempt["source"]]
        code, changes = _used_code(run, sharing, anonymous)
        facts = code.facts(exported)
        if all(facts["source"] != earlier["source"] for earlier in exported):
            source = f"{place}/{facts['source']}"
            for name, data in (code.files | code.manifests).items():
                _write(archive, f"{source}/{name}", data, name in code.executable)
            remarks += [f"{source}/{change}" for change in changes]
        exported.append(_cleaned(attempt, clean) | facts | {"host": "HOST"})
    record = _cleaned(run.data, clean) | {"attempts": exported}
    archive.writestr(f"{place}/{RUN_FILE}", json.dumps(record, indent=1))

    for file in (file for pattern in TEXTS for file in run.path.glob(pattern)):
        text = clean(file.read_text("utf-8", "replace"))
        archive.writestr(f"{place}/{file.relative_to(run.path).as_posix()}", text)
    plain = (file for pattern in AS_THEY_ARE for file in run.path.glob(pattern))
    for file in [*plain, *_checkpoints(run)]:
        archive.write(file, f"{place}/{file.relative_to(run.path).as_posix()}", zipfile.ZIP_STORED)
    return remarks + _add_scripts_files(archive, place, run, anonymous)


def _write(archive: zipfile.ZipFile, name: str, data: bytes, is_executable: bool = False) -> None:
    entry = zipfile.ZipInfo(name, time.localtime()[:6])
    entry.external_attr = (stat.S_IFREG | (0o755 if is_executable else 0o644)) << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _add_scripts_files(
    archive: zipfile.ZipFile, place: str, run: RunRecord, anonymous: Clean
) -> list[str]:
    """Python does not see what C code or a subprocess writes, so the time of a file counts too."""
    contents = contents_of(run.path)
    began = datetime.fromisoformat(run.data["attempts"][0]["time"]).timestamp()
    ended = (run.path / RUN_FILE).stat().st_mtime
    foreign = {file for file in contents.users if not began <= file.lstat().st_mtime <= ended}
    added = set(archive.namelist())
    remarks = []
    for file in sorted([*contents.written, *contents.users]):
        name = file.relative_to(run.path).as_posix()
        path = f"{place}/{name}"
        if is_machinery_file(name) or re.match(r"source(_\d+)?/", name) or path in added:
            continue
        if file in foreign:
            remarks.append(f"{path} is left out: it was added or edited after the run")
        elif file.is_symlink() or not file.is_file():
            remarks.append(f"{path} is left out: it is not a plain file")
        elif (size := size_of(file)) > MAX_FILE_BYTES:
            remarks.append(f"{path} is left out for its size, {format_size(size)}")
        elif (cleaned := _cleaned_output(data := file.read_bytes(), anonymous)) is None:
            remarks.append(f"{path} is left out: it holds a secret, and is not text")
        else:
            _write(archive, path, cleaned)
            remarks += _changes(path, data, cleaned)
    return remarks


def _cleaned_output(data: bytes, anonymous: Clean) -> bytes | None:
    """A file that is not text cannot be edited, so it goes as it is or not at all."""
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return anonymous(blank(data.decode())).encode()
    texts = b"\n".join(re.findall(rb"[ -~]{16,}", data)).decode()
    return data if blank(texts) == texts else None


def _changes(name: str, old: bytes, new: bytes) -> list[str]:
    if old == new:
        return []
    lines = [str(n) for n, line in enumerate(new.split(b"\n"), 1) if BLANK.encode() in line]
    if lines:
        return [f"{name}: a secret was taken out of line {', '.join(lines[:10])}"]
    return [f"{name}: a path, name or secret was taken out; check that it works"]


def _checkpoints(run: RunRecord) -> Iterator[Path]:
    """The best, the last, and those that a resume needs. The first command restores the links."""
    for last in run.checkpoint_steps()[-1:]:
        saved = read_checkpoint(run.step_file(last), hash_tensors=False)
        steps = {last, run.data["best"].get("step") or last}
        for step in sorted(steps.union(saved.get("run.place", {}).get("kept", ()))):
            files = run.step_file(step), run.step_file(step, "scored")
            yield from (file for file in files if file.exists())


def _used_code(
    run: RunRecord, attempts: Sequence[Attempt], anonymous: Clean
) -> tuple[Snapshot, list[str]]:
    """With what was changed in it. git's diff and the skipped files would name the drafts."""
    source = verified_source(run.path, attempts[0])
    hashes = read_manifest(source)["files"]
    names = [name for name in hashes if name != MANIFEST and (source / name).exists()]
    own = own_among(hashes, source)
    if all("used" in attempt for attempt in attempts):
        used = {name for attempt in attempts for name in attempt["used"]}
        used |= {*known_marks(source), f"{PACKAGE}/{RECORD}", *COMMANDS}
        used |= {"configs/keys.yaml", "readers/stored.py"}
        used |= {script_of(attempt) for attempt in attempts}
        names = [name for name in names if name in used or name.startswith(f"{PACKAGE}/configs/")]
    else:
        print(
            printable(f"{short_path(run.path)} has no record of its imports, so all its code goes")
        )
    snapshot = Snapshot()
    changes = []
    for name in names:
        data = cleaned = (source / name).read_bytes()
        # The machinery holds no secret, and a host may be named like a word in it.
        if b"\0" not in data and (name in own or not name.endswith(".py")):
            cleaned = _cleaned_source(name, data, anonymous)
        if cleaned != data and BLANK.encode() in cleaned:
            snapshot.blanked[name] = cleaned.decode(errors="surrogateescape")
        if name != f"{PACKAGE}/{RECORD}":
            changes += _changes(name, data, cleaned)
        if os.access(source / name, os.X_OK):
            snapshot.executable.add(name)
        snapshot.files[name] = cleaned
    return snapshot, changes


def _cleaned_source(name: str, data: bytes, anonymous: Clean) -> bytes:
    text = anonymous(data.decode(errors="surrogateescape"))
    if name.endswith(".yaml"):
        text = scrub_yaml(text)
    return blank_source(name, text.encode(errors="surrogateescape"))


def _readme(runs: dict[str, RunRecord], table: str, remarks: list[str]) -> str:
    lines = (
        shell_line(["python", f"{place}/source/runs.py", "reproduce", place]) for place in runs
    )
    inputs = {
        f"- `{key}`: `{run.settings.get(key, key)}`, with the fingerprint {fingerprint}\n"
        for run in runs.values()
        for key, fingerprint in run.attempt["inputs"].items()
        if key != "items"
    }
    return README.format(
        count=len(runs),
        table=table,
        first=next(iter(runs)),
        commands="\n".join(lines),
        data=DATA + "".join(sorted(inputs)) if inputs else "",
        remarks=REMARKS + "".join(f"- {remark}\n" for remark in remarks) if remarks else "",
    )
