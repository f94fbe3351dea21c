"""What a run has fitted to its data, such as classes and statistics. It holds for the whole run."""

from typing import Any

from ..base.files import write_json
from ..records.changes import check_holdout
from ..records.live_folder import RunFolder
from ..records.mending import fitted_info
from ..training import distributed

Info = dict[str, Any]


def earlier_info(folder: RunFolder) -> Info | None:
    """On a resume, the info of the first start."""
    start = folder.attempt["start_step"]
    return fitted_info(folder, start) if start and folder.has_data_info else None


def record_info(folder: RunFolder, info: Info, earlier: Info | None) -> Info:
    """Refuses data whose held-out splits have changed. Returns what a checkpoint should hold."""
    info = dict(info)
    attempt = folder.attempt
    if earlier is not None:
        is_same_code = attempt["code_digest"] == folder.sound_attempt["code_digest"]
        check_holdout(folder, attempt["inputs"], earlier, info, is_same_code)
    folder.note_items(info.get("fingerprint"))
    if earlier is None or "fork" in attempt:
        folder.update(baselines=info.get("baselines", {}))
    file = folder.path / "data.json"
    if distributed.is_main_process() and (earlier is None or not file.exists()):
        write_json(file, info)
    return info
