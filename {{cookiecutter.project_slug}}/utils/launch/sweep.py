"""A sweep's own folder and process: frozen at launch, given more values, and ranked at the end."""

import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from ..base import signals
from ..base.errors import UserError, require
from ..base.files import ROOT, try_lock, write_json, writing
from ..base.text import Override, key_of, short_path
from ..records import provenance
from ..records.finding import run_folders, run_of
from ..records.inputs import fingerprints, input_paths
from ..records.logs import say
from ..records.migrate import with_todays_targets
from ..records.ranking_rows import closing_table
from ..records.record import (
    FORMAT,
    LOCK_FILE,
    RUN_FILE,
    SWEEP_FILE,
    RunRecord,
    read_record,
    script_of,
)
from ..records.redact import scrub
from ..records.settings import LENGTH, about, flatten, repeats
from ..records.snapshot import place_of, read_snapshot, stored_form
from ..records.summary import summarize
from . import replay, slurm
from .config import config_folder, more_config_folders
from .config_source import inline_overrides
from .entry import become, name_in_project, recorded_hash_seed, started_script
from .overrides import as_override, grid_of, literal, parse_override, search_path, variables_in

FROZEN = "FROZEN_SWEEP"  # environment variable: the folder of the sweep that this process runs
PLUGINS = {"optuna": "optuna_sweeper", "slurm": "submitit_launcher"}
_locks: list[BinaryIO] = []


Grid = Mapping[str, Sequence[str]]


def frozen_folder() -> Path | None:
    return ROOT.parent if os.environ.get(FROZEN) == str(ROOT.parent) else None


def _job_folder(job: int) -> int:
    """In a sweep that has grown, Hydra's number for a job is not that of its folder."""
    return read_record(ROOT.parent / SWEEP_FILE)["attempts"][-1]["numbers"][job]


OmegaConf.register_new_resolver("job_folder", _job_folder, replace=True)


def is_a_search(config: DictConfig) -> bool:
    return "optuna" in config.hydra.sweeper._target_


def check_plugins(arguments: list[str]) -> None:
    require(
        not any(re.match(r"(hydra/launcher|launch)=.*\bjoblib\b", word) for word in arguments),
        "joblib's jobs would share processes; give launch=local, which takes the same n_jobs",
    )
    for extra, plugin in PLUGINS.items():
        if any(re.match(rf"launch=.*\b{extra}\b", argument) for argument in arguments):
            found = False
            with suppress(ModuleNotFoundError):
                found = importlib.util.find_spec(f"hydra_plugins.hydra_{plugin}") is not None
            require(found, f'launch={extra} needs a Hydra plugin: pip install -e ".[{extra}]"')


def check_launch() -> None:
    require(
        "TORCHELASTIC_RUN_ID" not in os.environ and int(os.getenv("SLURM_STEP_NUM_TASKS", 1)) == 1,
        "a sweep cannot run under torchrun or srun. For jobs of several processes, start it with "
        "plain python, and give hydra.launcher.processes_per_job=N, or launch=slurm "
        "hydra.launcher.tasks_per_node=N.",
    )


def _lock(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = try_lock(folder / LOCK_FILE)
    if lock is None:
        raise UserError(f"the sweep in {folder} is still running")
    _locks.append(lock)


def _experiment(args: list[str], moved: list[str]) -> list[str]:
    """The arguments that decide what each job is, and which number it gets."""
    deciding = []
    for arg in args:
        _, key, value = Override.of(arg)
        is_ours = re.match(r"(launch|hydra)\b|--config-dir", key) or arg.startswith("++")
        if value is not None and ("," in value or not (is_ours or about(key).resume != "fixed")):
            deciding.append(arg)
    return [arg for arg in deciding if key_of(arg) not in moved]


def _config_content(file: Path) -> object:
    """What a YAML file means to Hydra, so that an edited comment makes no difference."""
    text = with_todays_targets(stored_form(file).decode(errors="replace"))
    try:
        return yaml.safe_load(text), re.findall(r"@package\W*(\S+)", text)
    except yaml.YAMLError:
        return text


def _check_same_sweep(
    folder: Path,
    earlier: dict[str, Any],
    args: list[str],
    length: dict[str, Any],
    inputs: dict[str, str],
    configs: Path,
    grid: dict[str, list[str]],
) -> None:
    """Jobs that have started would refuse a change themselves, but the rest would take it."""
    moved = [key for key in inputs if inputs[key] == earlier["inputs"].get(key)]
    script = name_in_project(started_script())
    require(
        script_of(earlier) == script,
        f"{folder} holds a sweep of {script_of(earlier)}, not {script}; choose another folder",
    )
    then, now = (
        without_what_grew(a, earlier.get("grid", {}), grid) for a in (earlier["args"], args)
    )
    require(
        _experiment(then, moved) == _experiment(now, moved),
        f"{folder} holds a sweep over other values; see its command.sh, or choose another folder",
    )
    changes = []
    for key, text in provenance.differences(earlier["length"], length).items():
        old = earlier["length"][key]
        new = length[key]
        is_extension = type(old) is type(new) is int and new > old
        if not is_extension:
            changes.append(text)
    kept = scrub(inline_overrides())
    typed = set(map(key_of, args))
    for default in earlier.get("defaults", ()):
        if default not in kept and (key := key_of(default)) not in typed:
            changes.append(f"the default of {key} was edited")
    frozen = folder / earlier["source"] / place_of(configs)
    for file in sorted(frozen.rglob("*.yaml")):
        today = configs / file.relative_to(frozen)
        if today.exists() and _config_content(today) != _config_content(file):
            changes.append(f"{short_path(today)} was edited")
    require(
        not changes,
        f"{folder} holds a sweep with other settings ({'; '.join(changes)}). Nothing was changed. "
        f"Choose another folder, or continue it as it was: {replay.resume_line(folder)}",
    )


def _known_settings(config: DictConfig) -> dict[str, Any]:
    """None for a swept key without a default, or one whose resolver the script registers."""
    unresolved: Any = OmegaConf.to_container(config)
    keys = (key for key in flatten(unresolved) if not key.startswith("hydra."))
    return {key: OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in keys}


def _planned_grid(config: DictConfig, args: list[str]) -> dict[str, list[str]]:
    if is_a_search(config):
        return {}
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    grid = grid_of([*params, *(arg for arg in args if "=" in arg and arg[0] != "-")])
    return {key_of(key): values for key, values in grid.items() if len(values) > 1}


def freeze(folder: Path, config: DictConfig) -> NoReturn:
    """Record the sweep, then start again from its snapshot."""
    require(not (folder / RUN_FILE).exists(), f"{folder} holds a single run; choose another folder")
    replaced = ("hydra.sweep.dir=", "--config-path=", "--config-dir=")  # by the folder's own
    args = scrub([arg for arg in sys.argv[1:] if not arg.startswith(replaced)])
    record: dict[str, Any] = {"format": FORMAT, "attempts": []}
    if (folder / SWEEP_FILE).exists():
        record = read_record(folder / SWEEP_FILE, attempts=list)
    else:
        require(not (folder / "source").exists(), f"{folder} is not a sweep's; choose another")
    attempts = record["attempts"]
    settings = _known_settings(config)
    scrub(settings)  # so that each secret's variable is named after its whole key
    length = {key: settings.get(key) for key in LENGTH}
    inputs = cache(partial(fingerprints, settings))  # slow, so a new sweep is frozen first
    grid = _planned_grid(config, args)
    numbers = None
    if attempts:
        _check_same_sweep(folder, attempts[-1], args, length, inputs(), config_folder(config), grid)
        if grid != attempts[-1].get("grid", grid) or "numbers" in attempts[-1]:
            numbers = job_numbers(folder, grid, "BasicSweeper" in config.hydra.sweeper._target_)
    _lock(folder)
    write_json(folder / SWEEP_FILE, record)  # first, as it marks the folder as a sweep's
    typed = [
        Path(str(Override.of(arg).value).strip("'")) for arg in args if arg.startswith("data.")
    ]
    data = [*typed, *input_paths(settings).values()]
    configs = config_folder(config)
    snapshot = read_snapshot(ROOT, data, configs, more_config_folders(config))
    texts = [
        data.decode(errors="replace") for n, data in snapshot.files.items() if n[-5:] == ".yaml"
    ]
    defaults = scrub(inline_overrides())
    attempt = provenance.describe_start() | {
        "script": name_in_project(started_script()),
        "config": (place_of(configs) / config.hydra.job.config_name).as_posix(),
        "args": args,
        "defaults": defaults,
        "environment": variables_in([*texts, *args, *defaults])
        | search_path()
        | recorded_hash_seed(),
        "length": length,
        "grid": grid,
        **({"numbers": numbers} if numbers else {}),
        **snapshot.store(folder, attempts),
        "inputs": inputs(),
    }
    if not attempts:
        replay.write_command(folder, scrub(replay.train_command(started_script(), sys.argv[1:])))
    attempts.append(attempt)
    write_json(folder / SWEEP_FILE, record)
    places = [f"hydra.sweep.dir={literal(folder)}"]
    if numbers:
        places.append("hydra.sweep.subdir='${job_folder:${hydra.job.num}}'")
    command = replay.attempt_command(folder, attempt, places)
    _locks.pop().close()
    become(command.words, command.env | {FROZEN: str(folder.resolve())})


def prepare(config: DictConfig) -> None:
    """In the frozen process, just before the jobs are launched."""
    _lock(ROOT.parent)
    _drop_foreign_ranges(config)
    if "submitit" in config.hydra.launcher._target_:
        os.chdir(ROOT)  # its jobs import from their working directory first
        print("Ending this process leaves the jobs in Slurm's queue; `scancel` stops them, saved.")
        if not is_a_search(config):  # whose later trials count on each answer
            slurm.wait_for_every_job()
    else:
        signals.catch()


def _drop_foreign_ranges(config: DictConfig) -> None:
    """The search in configs/launch/ is over train.py's settings, which another script may lack."""
    params = config.hydra.sweeper.get("params") or {}
    typed = [arg for arg in sys.argv[1:] if "=" in arg and arg[0] != "-"]
    if any(
        parsed.is_sweep_override() for parsed in OverridesParser.create().parse_overrides(typed)
    ):
        known = {*config.keys(), *config.hydra.runtime.choices}
        for key in [k for k in params if k[0] != "+" and k.partition(".")[0] not in known]:
            with open_dict(config.hydra.sweeper.params):
                del params[key]


def check_job(config: DictConfig, path: Path) -> None:
    """A search is resumed by replaying its trials, so each must give the answer it gave before."""
    is_search = is_a_search(config)
    require(not is_search or config.best.metric, "a search needs a score; set best.metric")
    if is_search and (path / RUN_FILE).exists():
        trial = RunRecord.read(path).data
        require(trial["status"] != "failed", f"failed earlier: {trial.get('error')}")


def all_failed(folder: Path) -> bool:
    statuses = [summarize(job).status for job in run_folders(folder)]
    return bool(statuses) and "finished" not in statuses


def conclude(folder: Path) -> int:
    """Print the ranking. Returns the sweep's exit status."""
    os.chdir(read_record(folder / SWEEP_FILE)["attempts"][-1]["cwd"])
    for unused in folder.iterdir():
        with suppress(OSError):
            unused.rmdir()  # Hydra makes a folder even for a job that is not started
    jobs = list(run_folders(folder))
    ranking, all_finished = closing_table(jobs, folder, replay.runs_line("list", folder, "--group"))
    say(f"\n{ranking}")
    if signals.received or not all_finished:
        say(f"To continue this sweep: {replay.resume_line(folder)}")
    if signals.received:
        return 128 + signals.pending()
    return 0 if all_finished else 1


def _settings_by_job(sweep: Path) -> dict[int, dict[str, Any]]:
    found = {}
    for job in (job for job in sweep.iterdir() if job.name.isdigit()):
        with suppress(UserError):
            run = RunRecord.read(run_of(job))
            found[int(job.name)] = run.attempt["choices"] | run.settings | flatten(run.config)
    return found


def _value_of(key: str, text: str) -> Any:
    return parse_override(f"{key}={text}")[1]


def with_earlier_values(sweep: Path, grid: Grid, overrides: Sequence[str]) -> list[str]:
    """For `resume`: what is given for a swept key, for the seed, or as a list, joins the sweep."""
    joined = []
    for text in overrides:
        given = Override.of(text)
        values = next(iter(grid_of([text]).values()), [])
        if given.key in grid or given.key in repeats() or len(values) > 1:
            jobs = _settings_by_job(sweep).values()
            earlier = grid.get(given.key) or [as_override(job.get(given.key)) for job in jobs][:1]
            distinct = {repr(_value_of(given.key, value)): value for value in [*values, *earlier]}
            order = dict.fromkeys(
                repr(_value_of(given.key, value)) for value in [*earlier, *values]
            )
            text = given.with_value(",".join(distinct[value] for value in order))
        joined.append(text)
    return joined


def without_what_grew(args: Sequence[str], old: Grid, new: Grid) -> list[str]:
    """The arguments, less those of the keys that have kept all their values and gained more."""
    before = {key: {*old.get(key, ())} for key in new}  # empty if it had a single value
    grown = [key for key in new if before[key] < {*new[key]}]
    return [arg for arg in args if key_of(arg) not in grown]


def job_numbers(sweep: Path, grid: Grid, is_plain: bool) -> list[int]:
    """For each job in Hydra's order: the folder that has its values, or else a new one."""
    require(is_plain, "a halving sweep or a search cannot take more values; start another sweep")
    jobs = _settings_by_job(sweep)
    free = itertools.count(
        1 + max((int(f.name) for f in sweep.iterdir() if f.name.isdigit()), default=-1)
    )
    numbers = []
    for texts in itertools.product(*grid.values()):
        wanted = {key: _value_of(key, text) for key, text in zip(grid, texts, strict=True)}
        same = (n for n, job in jobs.items() if all(job.get(k) == v for k, v in wanted.items()))
        number = next((n for n in same if n not in numbers), None)
        numbers.append(next(free) if number is None else number)
    lost = sorted(jobs.keys() - {*numbers})
    require(not lost, f"these values leave out the sweep's jobs {lost}; keep its earlier values")
    return numbers
