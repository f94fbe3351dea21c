"""Score a run's checkpoint with the run's own code and config.

python eval.py latest
python eval.py RUN --split val --checkpoint last --json
python eval.py RUN data.path=other.csv      scores all of other data, unless it has splits
"""

import argparse
import json
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

from omegaconf import OmegaConf

from ..base._override import key_of
from ..base.errors import UserError, plain_errors, require
from ..base.files import write_json
from ..base.text import format_scores, short_path
from ..launch.restart import checkpoint_file, enter_run, run_parser, stored_config
from ..records import RunRecord, logs
from ..records.changes import changed_outside_code, changes_around, check_holdout
from ..records.inputs import fingerprints
from ..records.metrics_file import finite
from ..records.redact import scrub
from ..records.settings import about
from .recheck import compare_with_record
from .script import import_script, trained_model

log = logging.getLogger(__name__)


def score(run: RunRecord, args: argparse.Namespace, *, read_data: str) -> dict[str, Any]:
    """`read_data` names the project's function, which is imported only from the snapshot."""
    train = import_script(run, "eval.py")

    from ..checkpoint import load_checkpoint
    from ..device import allowing_tf32, autocast, get_device
    from ..meters import MetricLogger
    from ..training.parallel import evaluating
    from ..training.seed import set_deterministic

    cfg = stored_config(run, args.overrides)
    saved = load_checkpoint(checkpoint_file(run, args.checkpoint))
    inputs = fingerprints(OmegaConf.to_container(cfg), own_folder=run.path)  # type: ignore[arg-type]
    recorded = run.sound_attempt["inputs"]
    changed = [key for key in inputs if key[:5] == "data." and inputs[key] != recorded.get(key)]
    asked = {key_of(text): text for text in scrub(args.overrides)}
    is_new_reader = "data" in asked
    changed = [key for key in changed if key in asked or key in recorded]
    is_other_data = any(key in asked and not re.search("val|test", key) for key in changed)
    as_asked = inputs | {key: recorded[key] for key in recorded if key in asked or is_new_reader}

    set_deterministic(cfg.deterministic)
    device = get_device(cfg.device)
    data = resolve_name(read_data)(train, cfg, saved["data"], is_other_data)
    is_edited = data.info.get("fingerprint") != saved["data"].get("fingerprint")
    is_same_reader = not args.current_code and not any(key.startswith("data") for key in asked)
    if is_other_data:
        log.info("other data is scored as it is given; nothing checks it for training examples")
    elif args.split != "train":
        is_same_code = is_same_reader and not changed_outside_code(run)
        check_holdout(run, as_asked, saved["data"], data.info, is_same_code)
    notes = ["the dataset's items have changed"] if is_edited and is_same_reader else []
    try:
        model, task = trained_model(train, cfg, saved, data.info, device)
    finally:  # once the model's code is imported, and also if that is why it does not load
        for change in notes + changes_around(run, as_asked):
            log.warning(f"since the run, {change}; the score may differ")
    splits = {name: b for name, b in train.make_batches(cfg, data, task, device).items() if b}
    split = args.split or next(name for name in ("test", "val", "train") if name in splits)
    require(split in splits, f"this run has no {split} split; choose from {', '.join(splits)}")
    for key in changed & asked.keys() if not is_other_data else ():
        # A split of the user's own takes the place of a held-out one, and the others shift.
        require(split in key or key in recorded, f"{key} is not the {split} split; set --split")
    batches = splits[split]
    shown = MetricLogger().log_every(batches, 200, split) if batches.per_epoch > 200 else batches
    with allowing_tf32(cfg.tf32):
        scores = train.evaluate(cfg, model, task, shown, device)

    # Another question gets another folder, so that no answer replaces a different one.
    question = [asked[key] for key in asked if about(key).resume != "free"]
    question = [text for text in question if "${oc.env:" not in text]
    is_on_record = not question or all(inputs.get(k, 0) == recorded.get(k) for k in asked)
    question += [inputs[key] for key in changed]
    if args.current_code:
        question.append("current code")
    question += [data.info["fingerprint"]] if is_edited else []
    suffix = f"_{zlib.crc32(repr(question).encode()):08x}" if question else ""
    folder = run.path / "eval" / f"{split}_{args.checkpoint}{suffix}"
    result = {"split": split, "step": saved["step"], "examples": batches.examples}
    result |= finite(scores)
    log.info(f"{split}, {batches.examples:,} examples, step {saved['step']}")
    log.info(f"  {format_scores(scores)}")
    for caveat in data.info.get("caveats", ()):
        log.info(f"caveat: {caveat}")
    if is_on_record:
        if args.current_code:
            notes.append("this is today's code")
        notes += asked.values()
        result["matches_record"] = compare_with_record(run, result, scores, as_asked, notes)
    try:
        write_json(folder / "scores.json", result | {"overrides": scrub(args.overrides)})
        if hasattr(task, "write_report"):
            with evaluating(model), autocast(device, cfg.precision), allowing_tf32(cfg.tf32):
                task.write_report(model, (micro.batch for micro in batches), folder)
        log.info(f"written to {short_path(folder)}: {'  '.join(sorted(os.listdir(folder)))}")
    except UserError as error:  # someone else's run can still be scored
        log.warning(error)
    return result


def main(*, score: Callable[[RunRecord, argparse.Namespace], dict[str, Any]]) -> None:
    parser = run_parser(__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    parser.add_argument("--split", help="train, val or another; by default test, if there is one")
    parser.add_argument("--json", action="store_true", help="print only the scores, as JSON")
    args = parser.parse_intermixed_args()
    with plain_errors(), logs.to_screen():
        run = enter_run(args, "eval.py")
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            result = score(run, args)
    if args.json:
        print(json.dumps(result))
