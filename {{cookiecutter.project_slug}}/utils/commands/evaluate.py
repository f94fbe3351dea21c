"""Score a run's checkpoint with the run's own code and config.

python eval.py latest
python eval.py RUN --split val --checkpoint last --json
python eval.py RUN data.path=other.csv      scores all of other data, unless it has splits
"""

import argparse
import json
import logging
import math
import os
import re
import sys
import zlib
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..base.errors import UserError, plain_errors, require
from ..base.files import write_json
from ..base.text import format_scores, key_of, short_path
from ..launch.restart import checkpoint_file, enter_run, run_parser, stored_config
from ..records import logs, provenance
from ..records.changes import changed_outside_code, changes_around, check_holdout
from ..records.inputs import fingerprints
from ..records.metrics_file import finite
from ..records.record import RunRecord, Scores
from ..records.redact import scrub
from ..records.settings import about
from .load_run import import_script, trained_model

log = logging.getLogger(__name__)


class _Question:
    """How what is being scored differs from what the run itself scored."""

    def __init__(self, run: RunRecord, args: argparse.Namespace, cfg: DictConfig) -> None:
        settings: Any = OmegaConf.to_container(cfg)
        self.current_code = args.current_code
        self.overrides = {key_of(text): text for text in scrub(args.overrides)}
        # The fingerprints of the files that the settings name, by key: today's, and the run's.
        self.inputs = fingerprints(settings, own_folder=run.path)
        self.recorded = run.sound_attempt["inputs"]
        self.changed_files = [
            key
            for key in self.inputs
            if key.startswith("data.") and self.inputs[key] != self.recorded.get(key)
            if key in self.overrides or key in self.recorded
        ]
        self.given_files = [key for key in self.changed_files if key in self.overrides]

    @property
    def is_other_data(self) -> bool:
        """Another file stands in for the training data, and not only for a held-out split."""
        return any(not re.search("val|test", key) for key in self.given_files)

    @property
    def has_same_reader(self) -> bool:
        return not self.current_code and not any(key.startswith("data") for key in self.overrides)

    @property
    def unasked_inputs(self) -> dict[str, str]:
        """Today's fingerprints, in which a file that was replaced on purpose shows no change."""
        replaced = self.recorded.keys() if "data" in self.overrides else self.overrides.keys()
        return self.inputs | {key: self.recorded[key] for key in self.recorded.keys() & replaced}

    @property
    def deciding_overrides(self) -> list[str]:
        """Those that can change a score, unlike the device or a secret."""
        return [
            text
            for key, text in self.overrides.items()
            if about(key).resume != "free" and "${oc.env:" not in text
        ]

    @property
    def is_on_record(self) -> bool:
        """Whether the run's own score is an answer to it too."""
        has_same_files = all(
            key in self.inputs and self.inputs[key] == self.recorded.get(key)
            for key in self.overrides
        )
        return has_same_files or not self.deciding_overrides

    def folder_suffix(self, changed_items: str | None) -> str:
        """Another question gets another folder, so that no answer replaces a different one."""
        parts = [*self.deciding_overrides, *(self.inputs[key] for key in self.changed_files)]
        if self.current_code:
            parts.append("current code")
        if changed_items:
            parts.append(changed_items)
        return f"_{zlib.crc32(repr(parts).encode()):08x}" if parts else ""


def _score(run: RunRecord, args: argparse.Namespace, read_data: str) -> dict[str, Any]:
    script = import_script(run, "eval.py")

    from ..checkpoint import load_checkpoint
    from ..device import allowing_tf32, autocast, get_device
    from ..meters import MetricLogger
    from ..training.parallel import evaluating
    from ..training.seed import set_deterministic

    cfg = stored_config(run, args.overrides)
    saved = load_checkpoint(checkpoint_file(run, args.checkpoint))
    question = _Question(run, args, cfg)
    inputs = question.unasked_inputs
    set_deterministic(cfg.deterministic)
    device = get_device(cfg.device)

    data = resolve_name(read_data)(script, cfg, saved["data"], question.is_other_data)
    if question.is_other_data and "trained" not in saved["data"]:
        log.info("this run has no note of what it trained on, so all of the data is scored")
    if not question.is_other_data and args.split != "train":
        is_same_code = question.has_same_reader and not changed_outside_code(run)
        check_holdout(run, inputs, saved["data"], data.info, is_same_code)
    items = data.info.get("fingerprint")
    changed_items = items if items != saved["data"].get("fingerprint") else None
    notes = (
        ["the dataset's items have changed"] if changed_items and question.has_same_reader else []
    )
    try:
        model, task = trained_model(script, cfg, saved, data.info, device)
    finally:  # once the model's code is imported, and also if that is why it does not load
        for change in notes + changes_around(run, inputs):
            log.warning(f"since the run, {change}; the score may differ")

    splits = script.make_batches(cfg, data, task, device)
    split = _choose_split(args.split, [name for name in splits if splits[name]], question)
    batches = splits[split]
    shown = MetricLogger().log_every(batches, 200, split) if batches.per_epoch > 200 else batches
    with allowing_tf32(cfg.tf32):
        scores = script.evaluate(cfg, model, task, shown, device)
    log.info(f"{split}, {batches.examples:,} examples, step {saved['step']}")
    log.info(f"  {format_scores(scores)}")

    result = {"split": split, "step": saved["step"], "examples": batches.examples} | finite(scores)
    if question.is_on_record:
        if args.current_code:
            notes.append("this is today's code")
        notes += question.overrides.values()
        result["matches_record"] = compare_with_record(run, result, scores, inputs, notes)
    folder = run.path / "eval" / f"{split}_{args.checkpoint}{question.folder_suffix(changed_items)}"
    try:
        write_json(folder / "scores.json", result | {"overrides": scrub(args.overrides)})
        if hasattr(task, "write_report"):
            with evaluating(model), autocast(device, cfg.precision), allowing_tf32(cfg.tf32):
                task.write_report(model, (micro.batch for micro in batches), folder)
        log.info(f"written to {short_path(folder)}: {'  '.join(sorted(os.listdir(folder)))}")
    except UserError as error:  # someone else's run can still be scored
        log.warning(error)
    return result


def _choose_split(wanted: str | None, splits: list[str], question: _Question) -> str:
    split = wanted or next(name for name in ("test", "val", "train") if name in splits)
    require(split in splits, f"this run has no {split} split; choose from {', '.join(splits)}")
    if not question.is_other_data:
        # A split of the user's own takes the place of a held-out one, and the others shift.
        for key in question.given_files:
            is_that_split = split in key or key in question.recorded
            require(is_that_split, f"{key} is not the {split} split; set --split")
    return split


def main(read_data: str) -> None:
    """`read_data` names the project's function, which is imported only from the snapshot."""
    parser = run_parser(__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    parser.add_argument("--split", help="train, val or another; by default test, if there is one")
    parser.add_argument("--json", action="store_true", help="print only the scores, as JSON")
    args = parser.parse_intermixed_args()
    with plain_errors(), logs.to_screen():
        run = enter_run(args, "eval.py")
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            result = _score(run, args, read_data)
    if args.json:
        print(json.dumps(result))


def compare_with_record(
    run: RunRecord, result: dict[str, Any], scores: Scores, inputs: dict[str, str], notes: list[str]
) -> bool | None:
    """None if the run has no such score. `notes` are differences that the caller knows of."""
    rows = (row for row in run.rows() if row["split"] == result["split"] != "train")
    if not (found := [row for row in rows if row["step"] == result["step"]]):
        return None
    row = found[-1]
    # Other kernels round otherwise, which may also flip an example or two.
    hardware = other_hardware(run)
    share = max(0.01, 2 / result["examples"]) if hardware else 1e-5
    differing = [
        f"{name} {value:.5g}, recorded {row[name]:.5g}"
        for name, value in scores.items()
        if row.get(name) is not None
        if not math.isclose(value, row[name], rel_tol=share, abs_tol=share / 100)
    ]
    if differing:
        changes = [*notes, *changes_around(run, inputs), *hardware]
        changes += [text for attempt in run.sound_attempts for text in attempt["changes"]]
        unknown = "nothing that is recorded; look for a file or a variable that the code reads"
        log.warning(
            f"THIS IS NOT THE RECORDED SCORE: {'; '.join(differing)}.\n"
            f"What has changed: {'; '.join(dict.fromkeys(changes)) or unknown}."
        )
    return not differing


def other_hardware(run: RunRecord) -> list[str]:
    import torch

    attempt = run.sound_attempt
    then = {"cpu": attempt["cpu"], "threads": attempt["threads"], "processes": attempt["processes"]}
    now = {"cpu": provenance.processor_name(), "threads": torch.get_num_threads(), "processes": 1}
    changes = list(provenance.differences(then, now).values())
    return changes + [f"it ran on {name}" for name in attempt["devices"][:1] if name != "cpu"]
