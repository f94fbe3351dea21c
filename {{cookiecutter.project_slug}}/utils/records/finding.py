"""Finding runs: under a folder, by short name, and as `latest`. Also where a new one may lie."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ..base.errors import UserError, require
from ..base.files import MANIFEST, ROOT, claim_folder, write_json
from ..base.text import short_path
from .record import (
    DELETING,
    REPRODUCTIONS,
    REUSED_FILE,
    RUN_FILE,
    SPARE_RUN_FILE,
    SWEEP_FILE,
    RunRecord,
    read_json,
    read_record,
)

RUN_MARKS = {RUN_FILE, SPARE_RUN_FILE, DELETING[RUN_FILE]}
SWEEP_MARKS = {SWEEP_FILE, DELETING[SWEEP_FILE]}
ELSEWHERE_FILE = ".elsewhere.json"  # in outputs/: the last run that was started outside it


def default_outputs() -> Path:
    return Path("outputs").absolute() if Path("outputs").is_dir() else ROOT / "outputs"


def is_sweep(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in SWEEP_MARKS)


def is_run_or_sweep(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in RUN_MARKS | SWEEP_MARKS)


def run_of(job: Path) -> Path:
    """The folder itself, or the finished run that a sweep's job has reused."""
    if (job / REUSED_FILE).exists() and not (job / RUN_FILE).exists():
        return Path(os.path.normpath(job / read_json(job / REUSED_FILE)["run"]))
    return job


def walk(top: Path) -> Iterator[tuple[Path, set[str]]]:
    """Each folder at or under `top` that could be a run or a sweep, with the names of its files."""
    for folder, subfolders, files in os.walk(top):
        yield Path(folder), set(files)
        passed_over = r"\..*\.(tmp|deleted)"
        if not {*RUN_MARKS, *SWEEP_MARKS, "metrics.jsonl", "train.log"}.isdisjoint(files):
            passed_over = r"source(_\d+)?|checkpoints|media|wandb|\..*"
        subfolders[:] = [name for name in subfolders if not re.fullmatch(passed_over, name)]
        subfolders.sort(key=lambda name: (len(name), name) if name.isdigit() else (99, name))


def run_folders(top: Path) -> Iterator[Path]:
    """Every folder at or under `top` that looks like a run, even a broken one, or is reused."""
    runs: set[Path] = set()
    for folder, files in walk(top):
        if files & RUN_MARKS:
            runs.add(folder)
            yield folder
        elif REUSED_FILE in files:
            if (run_of(folder) / RUN_FILE).exists():
                yield run_of(folder)
        elif _looks_like_a_run(folder, files) and runs.isdisjoint(folder.parents):
            yield folder  # within a run, on the other hand, its script has made it


def _looks_like_a_run(folder: Path, files: set[str]) -> bool:
    """A script's own Hydra makes folders too, which may have a train.log."""
    is_hydras = (folder / ".hydra").is_dir() and "command.sh" not in files
    has_traces = bool(files & {"metrics.jsonl", "train.log"})
    return has_traces and not is_hydras and not files & SWEEP_MARKS


def find_folder(name: str | Path) -> Path:
    """What a command means by `name`: a folder, a run's short name, or `latest`."""
    require(
        str(name).strip(), "the name of a run is empty (an unset variable?); see `runs.py list`"
    )
    if name == "latest":
        return _latest()
    path = Path(os.path.expanduser(name)).absolute()
    if path.exists() or not re.fullmatch("[a-z]{7}", str(name)):
        return path
    found = []
    for folder in dict.fromkeys(run_folders(default_outputs())):
        with suppress(UserError):
            if RunRecord.read(folder).short_name == name:
                found.append(folder)
    require(len(found) < 2, f"{name} could be {' or '.join(map(str, found))}; name the folder")
    return found[0] if found else path


def find_run(name: str | Path) -> RunRecord:
    """A run by its folder or short name, or `latest`: the one started or continued last."""
    path = find_folder(name)
    shown = f"latest, {short_path(path)}," if name == "latest" else name
    require(not (path / SWEEP_FILE).exists(), f"{shown} is a sweep; name one of its jobs")
    require(
        not (path / DELETING[RUN_FILE]).exists(),
        f"{shown} is half deleted; `runs.py delete` removes the rest",
    )
    hint = "name its folder, and use --checkpoint" if path.is_file() else "see `runs.py list`"
    require((path / RUN_FILE).exists(), f"{shown} is not a run folder; {hint}")
    return RunRecord.read(path)


def note_start(folder: Path) -> None:
    """So that `latest` does not mean an older run when this one lies outside outputs/."""
    outputs = default_outputs()
    real = folder.resolve()
    is_temporary = real.is_relative_to(Path(tempfile.gettempdir()).resolve())
    is_a_test = is_temporary and not real.is_relative_to(outputs.parent.resolve())
    if outputs.is_dir() and not is_a_test and not real.is_relative_to(outputs.resolve()):
        with suppress(UserError):  # someone else's project, or two jobs at once
            write_json(outputs / ELSEWHERE_FILE, str(folder))


def _latest() -> Path:
    """Whatever became of it. A sweep stands for its last job, if it has started any."""
    outputs = default_outputs()
    tops = [outputs]
    with suppress(UserError):
        tops.append(Path(read_json(outputs / ELSEWHERE_FILE)))
    started = {
        folder: _last_start(folder / record)
        for top in tops
        for folder, files in walk(top)
        for record in files & {RUN_FILE, SWEEP_FILE, *DELETING.values()}
        if folder.parent != outputs / REPRODUCTIONS
    }
    require(started, f"there is no run in {outputs} yet; start one with train.py")
    newest = max(started, key=started.__getitem__)
    jobs = [folder for folder in started if newest in folder.parents] if is_sweep(newest) else []
    return max(jobs, key=started.__getitem__, default=newest)


def _last_start(record: Path) -> float:
    try:
        return datetime.fromisoformat(read_json(record)["attempts"][-1]["time"]).timestamp()
    except (UserError, LookupError, TypeError, ValueError):  # damaged, or killed at its start
        return record.lstat().st_mtime if is_ours(record.parent) else 0


def split_off_module(name: str | Path) -> tuple[str | Path, str | None]:
    """`outputs/pre:encoder` means what that run tracked as `encoder`."""
    match = None if os.path.exists(name) else re.fullmatch(r"(..+):(\w+)", str(name))
    return (match[1], match[2]) if match else (name, None)


def weights_file(name: str | Path) -> Path:
    """The file that a setting names, or that run's best checkpoint, or else its last."""
    name = split_off_module(name)[0]
    if Path(name).is_file():
        return Path(name)
    run = find_run(name)
    file = run.checkpoint("best") or run.checkpoint("last")
    if file is None:
        raise UserError(f"{run.path} has no checkpoint; the run is {run.status}")
    return file


def is_ours(folder: Path) -> bool:
    """Whether it is a run or a sweep. A project may have a run.json that means something else."""
    if not is_run_or_sweep(folder):
        return False
    for name in RUN_MARKS | SWEEP_MARKS:
        with suppress(UserError):
            return bool(read_record(folder / name, attempts=list))
    return os.path.isfile(folder / "source" / MANIFEST)  # damaged


def host_of(path: Path) -> Path | None:
    """The nearest run or sweep that `path` lies in."""
    return next(filter(is_ours, Path(os.path.realpath(path)).parents), None)


def claim_stamped_folder(wanted: Path) -> Path:
    """For a name made from the time. It goes beside a run or a sweep that it would lie in."""
    while (host := host_of(wanted)) and not default_outputs().resolve().is_relative_to(host):
        wanted = host.with_name(f"{host.name}_{wanted.name}")
    _check_has_no_host(wanted)
    return claim_folder(wanted)


def check_place(name: str) -> None:
    """For a folder that the user chose: a new run or sweep may not lie in another, or hold one."""
    require(name.strip(), "the folder's name is empty (an unset variable?); name a folder")
    folder = Path(name).absolute()
    if is_run_or_sweep(folder):
        return
    _check_has_no_host(folder)
    for inner, files in walk(folder):
        require(
            not (files & (RUN_MARKS | SWEEP_MARKS) and is_ours(inner)),
            f"{short_path(folder)} holds {short_path(inner)}, and a run or a sweep cannot lie "
            "inside another; choose another folder",
        )


def _check_has_no_host(folder: Path) -> None:
    if host := host_of(folder):
        raise UserError(
            f"{short_path(folder)} would lie inside the {'sweep' if is_sweep(host) else 'run'} "
            f"{short_path(host)}; choose a folder outside it"
        )
