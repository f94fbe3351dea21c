"""Whether two runs are the same to the bit, judged without torch."""

import hashlib
import zipfile
from itertools import zip_longest
from pathlib import Path

from utils.errors import UserError, require
from utils.records import Row, RunRecord, flatten
from utils.records.provenance import differences
from utils.records.settings import identity


def stored_step(run: RunRecord) -> int:
    """The step of the newest checkpoint."""
    steps = run.checkpoint_steps()
    require(steps, f"{run.path} has no checkpoint to compare with")
    return max(steps)


def _tensor_hashes(path: Path) -> list[bytes]:
    """A checkpoint is a zip with each tensor's bytes in a member of its own."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if "/data/" in name]
            return [hashlib.sha256(archive.read(name)).digest() for name in members]
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"NOT REPRODUCED: {path} is damaged or missing ({error})") from error


def first_difference(run: RunRecord, again: RunRecord) -> str | None:
    step, finished = stored_step(run), run.status == "finished"
    if difference := _differing_row(_rows(run, step, finished), _rows(again, step, finished)):
        return difference + (
            f"; the new run failed: {again.data['error']}" if "error" in again.data else ""
        )
    links = ["last.pt", "best.pt"] if run.data["best"].get("step") else ["last.pt"]
    for name in [f"step_{step:08d}.pt", *(links if finished else ())]:
        if len({tuple(_tensor_hashes(x.path / "checkpoints" / name)) for x in (run, again)}) > 1:
            return f"the logged scores agree, but checkpoints/{name} differs"
    wrong = differences(_claims(run), _claims(again)).values() if finished else ()
    return f"training agrees, but the records do not: {'; '.join(wrong)}" if wrong else None


def _rows(run: RunRecord, step: int, finished: bool) -> list[Row]:
    """For an unfinished run, only what came before its checkpoint for certain."""
    rows = run.history()
    return (
        rows
        if finished
        else [
            r for r in rows if r["step"] < step + (r["split"] == "train") and r["split"] != "test"
        ]
    )


def _differing_row(recorded: list[Row], fresh: list[Row]) -> str | None:
    agreed = 0
    for old, new in zip_longest(recorded, fresh):
        row = old or new
        if old != new:
            how = "; ".join(differences(old, new).values()) if old and new else "a row is missing"
            return f"first at step {row['step']} ({row['split']}: {how}); equal up to step {agreed}"
        agreed = row["step"]
    return None


def _claims(run: RunRecord) -> dict[str, object]:
    results = {"step": run.data["step"], "best": run.data["best"], "metrics": run.data["metrics"]}
    return flatten(results, "run.json ") | identity(run.config, run.attempt["inputs"])
