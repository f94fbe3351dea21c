"""Predict with a run's checkpoint, code and config. No training data is needed.

python predict.py latest new.csv -o answers.csv      a table with the run's columns
python predict.py RUN photos/ -o answers.csv         an image, or a folder of them
python predict.py RUN "ROMEO:" task.length=500       a prompt to continue
"""

import argparse
import glob
import logging
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runbook.script import import_script
from utils.build import build
from utils.errors import UserError, plain_errors, require
from utils.files import write_text
from utils.launch.overrides import parse_override
from utils.launch.restart import checkpoint_file, enter_run, run_parser, stored_config
from utils.records import OUR_FILES, RunRecord, logs
from utils.records.changes import changes_around
from utils.records.inputs import fingerprints, input_paths
from utils.text import format_csv, format_table, printable

log = logging.getLogger(__name__)


def _settings(cfg: DictConfig) -> Any:
    """Unresolved, so that no secret is needed."""
    return OmegaConf.to_container(cfg)


def predictions(run: RunRecord, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    train = import_script(run, "predict.py")
    import torch

    from utils.checkpoint import load_checkpoint, restore
    from utils.device import autocast, get_device, move_to_device
    from utils.parallel import evaluating
    from utils.seed import set_deterministic

    cfg = stored_config(run, args.overrides)
    saved = load_checkpoint(checkpoint_file(run, args.checkpoint))
    info, device = saved["data"], get_device(cfg.device)
    set_deterministic(cfg.deterministic)
    model, task = train.build_model(cfg, info, device)
    restore(saved, model=model)
    unread = {
        key: value for key, value in run.sound_attempt["inputs"].items() if key[:5] == "data."
    }
    others = fingerprints({key: value for key, value in _settings(cfg).items() if key != "data"})
    for change in changes_around(run, others | unread):
        log.warning(f"since the run, {change}; the answers may differ")
    if not hasattr(task, "predict"):
        raise UserError(f"{type(task).__name__} has no predict() method")
    require(
        "read_inputs" in info,
        "this run's dataset does not say how to read new inputs. Give it info['read_inputs']: "
        "the dotted name of a function like readers.images.read_inputs.",
    )

    # How the training file was spelt says nothing about this one, so only today's keys apply.
    options = {key.removeprefix("data."): v for key, v in map(parse_override, args.overrides)}
    reader = OmegaConf.create({"reader": {"_target_": info["read_inputs"]}})
    items = iter(build(reader, "reader", **options | {"source": args.input, "info": info}))
    while chunk := list(islice(items, max(1, cfg.batch_size // cfg.accumulate))):
        inputs = move_to_device(torch.utils.data.default_collate([x for _, x in chunk]), device)
        with evaluating(model), autocast(device, cfg.precision):
            columns = task.predict(model, inputs)
        for index, (origin, _) in enumerate(chunk):
            yield origin | {name: values[index] for name, values in columns.items()}


def check_output(output: Path, source: str, run: RunRecord) -> None:
    is_csv = output.suffix.lower() not in (".xlsx", ".xls", ".json", ".parquet")
    require(is_csv, "the output is CSV; give -o a name that ends in .csv")
    if not output.exists():
        return
    protected = {
        "input": [Path(source)],
        "run's data": list(input_paths(_settings(stored_config(run, []))).values()),
        "run's record": [run.path / name for name in (*OUR_FILES, "train.log", "memory.csv")],
    }
    for what, paths in protected.items():
        files = (
            file for path in paths for file in [str(path), *glob.glob(str(path), recursive=True)]
        )
        is_it = any(os.path.exists(file) and output.samefile(file) for file in files)
        require(not is_it, f"-o names the {what}; choose another file")


def main() -> None:
    parser = run_parser(__doc__)
    parser.add_argument("input", metavar="INPUT", help="a table, an image, a folder or a prompt")
    parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    parser.add_argument("-o", "--output", type=Path, help="a CSV file; without it, the screen")
    args = parser.parse_intermixed_args()
    with plain_errors(), logs.to_screen():
        run, output = enter_run(args, "predict.py"), args.output
        is_one = all("=" in word for word in args.overrides)
        require(is_one, "give one INPUT; images can be a folder")
        if output:
            check_output(output, args.input, run)
        rows = list(predictions(run, args))
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        if output:
            write_text(output, format_csv(table))
            print(f"wrote {len(rows):,} prediction(s) to {output}")
        elif "prompt" in rows[0]:
            print(printable(rows[0]["prompt"] + rows[0]["prediction"]))
        else:
            print(format_table(table))


if __name__ == "__main__":
    main()
