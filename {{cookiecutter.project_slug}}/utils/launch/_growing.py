"""A sweep that takes more values. Each job that it has keeps its folder."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base._override import Override, key_of
from ..base.errors import UserError, require
from ..records import RunRecord, flatten
from ..records.finding import run_of
from ..records.settings import repeats
from .overrides import as_override, grid_of, parse_override

Grid = Mapping[str, Sequence[str]]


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
