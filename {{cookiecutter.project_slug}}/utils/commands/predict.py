"""Predict with a run's checkpoint, code and config. No training data is needed.

python predict.py latest new.csv -o answers.csv      a table with the run's columns
python predict.py RUN photos/ -o answers.csv         an image, or a folder of them
python predict.py RUN "ROMEO:" task.length=500       a prompt to continue, or to answer
python predict.py RUN --samples 16 -o samples.png    no input: what the task's sample() gives
"""

import argparse
import glob
import logging
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from ..base.errors import plain_errors, require
from ..base.files import atomic_open, write_text
from ..base.text import format_csv, format_table, printable
from ..launch.overrides import parse_override
from ..launch.restart import checkpoint_file, enter_run, run_parser, stored_config
from ..records import logs
from ..records.changes import changes_around
from ..records.inputs import fingerprints, input_paths
from ..records.metrics_file import finite
from ..records.record import OUR_FILES, RunRecord
from ..records.settings import key_with_role
from ..training.build import build
from .load_run import import_script, trained_model

log = logging.getLogger(__name__)


def _settings(cfg: DictConfig) -> Any:
    """Unresolved, so that no secret is needed."""
    return OmegaConf.to_container(cfg)


class _Answered(dict[str, Any]):
    """A row that has an answer, although it may have a `problem` too."""


class _Trained(NamedTuple):
    script: Any
    cfg: DictConfig
    info: dict[str, Any]
    device: Any
    model: Any
    task: Any

    def ask(self, method: str, *arguments: Any) -> Any:
        from ..device import allowing_tf32, autocast, move_to_device
        from ..training.parallel import evaluating

        precision = autocast(self.device, self.cfg.precision)
        with evaluating(self.model), precision, allowing_tf32(self.cfg.tf32):
            return getattr(self.task, method)(self.model, *move_to_device(arguments, self.device))


def _load(run: RunRecord, args: argparse.Namespace, method: str) -> _Trained:
    script = import_script(run, "predict.py")
    from ..checkpoint import load_checkpoint
    from ..device import get_device
    from ..training.seed import set_deterministic

    cfg = stored_config(run, args.overrides)
    saved = load_checkpoint(checkpoint_file(run, args.checkpoint))
    set_deterministic(cfg.deterministic)
    info = saved["data"]
    device = get_device(cfg.device)
    model, task = trained_model(script, cfg, saved, info, device)
    unread = {
        key: value for key, value in run.sound_attempt["inputs"].items() if key[:5] == "data."
    }
    others = fingerprints({key: value for key, value in _settings(cfg).items() if key != "data"})
    for change in changes_around(run, others | unread):
        log.warning(f"since the run, {change}; the answers may differ")
    require(hasattr(task, method), f"{type(task).__name__} has no {method}() method")
    return _Trained(script, cfg, info, device, model, task)


def _predict(run: RunRecord, args: argparse.Namespace, collator: str) -> Iterator[dict[str, Any]]:
    trained = _load(run, args, "predict")
    cfg = trained.cfg
    info = trained.info
    require(
        "read_inputs" in info,
        "this run's dataset does not say how to read new inputs. Give it info['read_inputs']: "
        "the dotted name of a function like readers.images.read_inputs.",
    )

    # How the training file was spelt says nothing about this one, so only today's keys apply.
    options = {key.removeprefix("data."): v for key, v in map(parse_override, args.overrides)}
    reader = OmegaConf.create({"reader": {"_target_": info["read_inputs"]}})
    items = iter(build(reader, "reader", **options | {"source": args.input, "info": info}))
    collate = resolve_name(collator)(trained.script, cfg, info)
    size = max(1, cfg.batch_size // cfg.get(key_with_role("parts of a batch"), 1))
    size = 1 if info.get("input_kind") == "tokens" else size  # prompts differ in length
    while chunk := list(islice(items, size)):
        readable = [inputs for _, inputs in chunk if inputs is not None]
        columns = trained.ask("predict", collate(readable)) if readable else {}
        answers = zip(*columns.values(), strict=True)
        for origin, inputs in chunk:
            answer = {} if inputs is None else dict(zip(columns, next(answers), strict=True))
            if answer != finite(answer):
                yield origin | {"problem": "the model's answer is not finite"}
            else:
                yield _Answered(origin | answer) if answer else origin


def _as_table(rows: list[dict[str, Any]]) -> list[list[Any]]:
    """A row without an answer keeps its place, and says why."""
    require(rows, "the input is empty")
    names = sorted(dict.fromkeys(n for row in rows for n in row), key=lambda n: n == "problem")
    if troubled := [row for row in rows if "problem" in row]:
        first = "{} {}: ".format(*next(iter(troubled[0].items()))) + str(troubled[0]["problem"])
        is_any_answered = len(troubled) < len(rows) or any(isinstance(r, _Answered) for r in rows)
        require(is_any_answered, f"no input got an answer ({first})")
        log.warning(f"{len(troubled):,} input(s) have a problem; the first is {first}")
    return [names, *([row.get(name, "") for name in names] for row in rows)]


def _write_samples(run: RunRecord, args: argparse.Namespace) -> None:
    """Texts go to the screen or a CSV file, and images to a PNG."""
    require(args.samples > 0, "give an INPUT, or --samples N")
    trained = _load(run, args, "sample")
    samples = trained.ask("sample", args.samples, trained.device)
    output = args.output
    if not isinstance(samples[0], str):
        from ..run.journal import as_png

        require(output and output.suffix == ".png", "the samples are images; add -o NAME.png")
        with atomic_open(output) as file:
            file.write(as_png(samples))
    elif output:
        write_text(output, format_csv([["sample"], *([text] for text in samples)]))
    print(
        f"wrote {len(samples):,} sample(s) to {output}"
        if output
        else printable("\n\n".join(samples))
    )


def _check_output(output: Path, source: str, run: RunRecord) -> None:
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


def main(collator: str) -> None:
    """`collator` names the project's function, which is imported only from the snapshot."""
    parser = run_parser(__doc__)
    kinds = "a table, an image, a folder or a prompt"
    parser.add_argument("input", nargs="?", metavar="INPUT", help=kinds)
    parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    parser.add_argument("-o", "--output", type=Path, help="a CSV file; without it, the screen")
    parser.add_argument("--samples", type=int, default=0, metavar="N", help="in place of INPUT")
    args = parser.parse_intermixed_args()
    if args.samples and args.input:
        args.overrides = [args.input, *args.overrides]  # argparse took the first one for INPUT
        args.input = None
    with plain_errors(), logs.to_screen():
        run = enter_run(args, "predict.py")
        output = args.output
        is_one = all("=" in word for word in args.overrides)
        require(is_one, "give one INPUT; images can be a folder")
        if output:
            _check_output(output, args.input or "", run)
        if args.input is None:
            return _write_samples(run, args)
        rows = list(_predict(run, args, collator))
        table = _as_table(rows)
        if output:
            write_text(output, format_csv(table))
            print(f"wrote {len(rows):,} prediction(s) to {output}")
        elif len(rows) == 1 and "question" in rows[0]:
            print(printable(rows[0]["prediction"]))
        elif len(rows) == 1 and "prompt" in rows[0]:
            print(printable(rows[0]["prompt"] + rows[0]["prediction"]))
        else:
            print(format_table(table))
