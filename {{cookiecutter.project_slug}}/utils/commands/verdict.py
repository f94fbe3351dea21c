"""Whether two runs are the same to the bit, judged without torch."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from ..base.errors import require
from ..base.text import first_few
from ..records.changes import file_digest
from ..records.checkpoint_file import differing_entries, read_checkpoint
from ..records.curves import curves_of
from ..records.provenance import differences
from ..records.record import Row, RunRecord
from ..records.score_names import is_usual
from ..records.settings import flatten
from ..records.signature import signature
from .file_verdict import differing_files


def stored_step(run: RunRecord) -> int:
    """The step of the newest checkpoint. A finished run that has lost them still has its rows."""
    steps = run.checkpoint_steps()
    require(steps or run.status == "finished", f"{run.path} has no checkpoint to compare with")
    return max(steps, default=run.data["step"])


def first_difference(run: RunRecord, again: RunRecord, has_same_end: bool = False) -> str | None:
    """With `has_same_end`, both were stopped in the same way, and are compared as finished runs."""
    step = stored_step(run)
    finished = has_same_end or run.status == "finished"
    failure = again.data["attempts"][-1].get("error") or again.data.get("error")
    if failure and again.data["attempts"][-1].get("false_start"):
        return f"the new run did not train: {failure}"
    score = _differing_row(_rows(run, step, finished), _rows(again, step, finished))
    tensor = _differing_checkpoint(run, again, step, finished)
    if score:
        return "; ".join(filter(None, [score, tensor, failure and f"it failed: {failure}"]))
    if tensor:
        return f"the logged scores agree, but {tensor}"
    if media := _differing_media(run, again) if finished else None:
        return f"the logged scores agree, but media/{media} differs"
    if files := differing_files(run, again) if finished else []:
        return f"the weights and the logged scores agree, but {first_few(files, 3)}"
    if finished and (printed := differing_scores(run, again)):
        return f"the weights agree, but not all that the script printed: {printed[0]}"
    wrong = differences(_claims(run, again), _claims(again, run)).values() if finished else ()
    return f"training agrees, but the records do not: {'; '.join(wrong)}" if wrong else None


def usual_scores(run: RunRecord) -> dict[str, float | None]:
    """The last of each that it did not report. A number of another name may be a timing."""
    found = [] if run.has_data_info else curves_of(run)
    return {one.name: one.last for one in found if not one.reported_as and is_usual(one.name)}


def differing_scores(run: RunRecord, again: RunRecord) -> list[str]:
    old = usual_scores(run)
    new = usual_scores(again)
    return [text for name, text in differences(old, new).items() if name in old and name in new]


def _differing_checkpoint(
    run: RunRecord, again: RunRecord, step: int, finished: bool
) -> str | None:
    """One that a stop left may be from just before a validation, so only its tensors count."""
    pairs = [(run.step_file(step), again.step_file(step))] if run.checkpoint_steps() else []
    for which in ("best", "last") if finished else ():
        old = run.checkpoint(which)
        new = again.checkpoint(which)
        pairs += [(old, new)] if old and new else []
    for old, new in pairs:
        if not new.exists():
            return f"the new run has no checkpoints/{new.name}"
        states = read_checkpoint(old), read_checkpoint(new)
        tensors = list(differing_entries(*states, only_tensors=True))
        if names := tensors or (list(differing_entries(*states)) if finished else []):
            return f"checkpoints/{old.name} differs, first in {names[0]}"
    return None


def _differing_media(run: RunRecord, again: RunRecord) -> str | None:
    """Where a run was extended, it keeps what its earlier ending saved, and a replay has none."""
    old, new = ({f.name: file_digest(f) for f in x.path.glob("media/*")} for x in (run, again))
    joins = [f"_{a['start_step']:08d}." for a in again.sound_attempts if a["start_step"]]
    names = (name for name in differences(old, new) if not any(join in name for join in joins))
    return min(names, default=None)


def _rows(run: RunRecord, step: int, finished: bool) -> Iterator[Row]:
    """For an unfinished run, only what came before its checkpoint for certain."""
    for row in run.rows():
        if finished or (row["step"] < step + (row["split"] == "train") and row["split"] != "test"):
            yield row


def _differing_row(recorded: Iterable[Row], fresh: Iterable[Row]) -> str | None:
    agreed = 0
    for old, new in zip_longest(recorded, fresh):
        row = old or new
        if old != new:
            how = "; ".join(differences(old, new).values()) if old and new else "a row is missing"
            return f"first at step {row['step']} ({row['split']}: {how}); equal up to step {agreed}"
        agreed = row["step"]
    return None


def _claims(run: RunRecord, other: RunRecord) -> dict[str, object]:
    """A file counts by its contents only if both runs had it for an input."""
    inputs = {k: v for k, v in run.attempt["inputs"].items() if k in other.attempt["inputs"]}
    results = {"step": run.data["step"], "best": run.data["best"], "metrics": run.data["metrics"]}
    where = {"inputs": inputs, "folder": run.attempt.get("folder", str(run.path))}
    return flatten(results, "run.json ") | signature(run.config, where).settings
