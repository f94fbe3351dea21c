"""`runs.py report`: one HTML file that needs nothing else. report.html lays it out."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import ROOT, write_text
from ..base.text import format_duration, format_value, short_path
from ..records import RunRecord, default_outputs
from ..records.ranking import Group, best_first, group_runs
from ..records.record import describe_fork
from ..records.summary import Summary, differing_settings, format_settings
from .charts import curves_of, point_of
from .inspection import circumstances, code_difference, command_of
from .listing import select, verdicts
from .tables import splits_of

POINTS = 60_000  # of each metric and split, shared out over the runs
MEDIA_BYTES, MEDIA_EACH = 30 << 20, 8  # in all; and the most of one name in one run
PICTURED = 30  # the first so many runs show their memory


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _media(run: Path, allowance: int) -> list[dict[str, str]]:
    """The last file of each name, then earlier ones at even gaps, as far as there is room."""
    by_name = defaultdict(list)
    for file in sorted([*run.glob("media/*.png"), *run.glob("media/*.txt")], reverse=True):
        by_name[file.stem.rpartition("_")[0]].append(file)
    spaced = (files[:: -(-len(files) // MEDIA_EACH)] for files in by_name.values())
    shown = []
    for _, file in sorted(pair for files in spaced for pair in enumerate(files)):
        if file.stat().st_size <= allowance:
            allowance -= file.stat().st_size
            shown.append(file)
    return [
        {"title": file.stem, "image": _encoded(file.read_bytes())}
        if file.suffix == ".png"
        else {"title": file.stem, "text": file.read_text("utf-8", "replace")}
        for file in sorted(shown)
    ]


def _details(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    details, code = [], {}
    for number, summary in enumerate(runs):
        path = Path(summary.path)
        blocks, media = {"Problem": [summary.problem or ""]}, []
        if summary.status != "damaged":
            run, first = RunRecord.read(path), RunRecord.read(Path(runs[0].path))
            attempts, digest = run.data["attempts"], run.attempt["source_digest"]
            blocks["Command"] = [command_of(path)]
            forks = {a["start_step"]: describe_fork(a) for a in attempts if "fork" in a}
            blocks["Lineage"] = list(forks.values())
            blocks["Inexact"] = summary.inexact
            blocks["A resume would lose"] = run.data.get("findings", [])
            blocks["Changed between attempts"] = [text for a in attempts for text in a["changes"]]
            if digest not in code:
                code[digest] = code_difference(first, run)
                if len(code[digest]) > 200:
                    code[digest][200:] = ["... see `runs.py diff`"]
            for title, lines in ({"code": code[digest]} | circumstances(first, run)).items():
                blocks[f"{title.capitalize()}, against the first run in the table"] = lines
            media = _media(path, MEDIA_BYTES // len(runs))
            if number < PICTURED and (path / "memory.png").is_file():
                media.append(
                    {"title": "memory", "image": _encoded((path / "memory.png").read_bytes())}
                )
        title = f"{summary.short_name or ''} {short_path(path)}"
        details.append({"title": title, "blocks": blocks, "media": media})
    return details


def _table(columns: list[dict[str, Any]], settings: list[dict[str, Any]]) -> list[list[str]]:
    """The header, then a row each. Every setting that differs gets a column."""
    keys = list(dict.fromkeys(key for own in settings for key in own))
    rows = [
        [
            *map(format_value, row.values()),
            *(format_settings({"": own[k]})[1:] if k in own else "-" for k in keys),
        ]
        for row, own in zip(columns, settings, strict=True)
    ]
    return [[*columns[0], *keys], *rows] if rows else [[]]


def _run_table(runs: Sequence[Summary]) -> list[list[str]]:
    others = list(dict.fromkeys(split for run in runs for split in run.others))
    columns = [
        {"run": run.short_name or short_path(Path(run.path)), "status": run.marked_status}
        | {"step": run.step, "metric": run.metric, "val": run.score, "test": run.test}
        | {split: run.others.get(split) for split in others}
        | {"time": run.seconds and format_duration(run.seconds)}
        for run in runs
    ]
    return _table(columns, differing_settings(runs))


def _group_table(groups: Sequence[Group]) -> list[list[str]]:
    splits, has_gaps = splits_of(groups), any(group.gaps for group in groups)
    columns = [
        {"#": place, "n": group.size, "metric": group.metric}
        | {f"{title} ± 95%": group.estimate(name) for title, name in splits.items()}
        | ({"not counted": group.notes} if has_gaps else {})
        for place, group in enumerate(groups, start=1)
    ]
    return _table(columns, [group.settings for group in groups])


def write_report(places: list[str], filters: list[str], output: Path | None) -> None:
    """One self-contained HTML page: the ranking, curves, score against setting, and each run."""
    import jinja2

    try:
        from plotly.offline import get_plotlyjs
    except ModuleNotFoundError as error:
        raise UserError("the report needs plotly: pip install -e .") from error

    runs = sorted(select(places, filters), key=lambda run: (run.status == "damaged", run.rank))
    require(runs, "there are no runs to report on")
    groups = best_first(group_runs(runs))
    points = max(100, min(2000, POINTS // len(runs)))
    template, script = (Path(__file__).with_name(f"report.{kind}") for kind in ("html", "js"))
    page = jinja2.Template(template.read_text("utf-8"), autoescape=True).render(
        title=ROOT.name,
        subtitle=f"{len(runs)} run(s), {datetime.now():%Y-%m-%d %H:%M}",
        verdicts=verdicts(groups),
        group_table=_group_table(groups),
        run_table=_run_table(runs),
        groups=[point_of(group) | curves_of(group, points) for group in groups],
        runs=_details(runs),
        scripts=[_encoded(get_plotlyjs().encode()), _encoded(script.read_bytes())],
    )
    output = output or default_outputs() / "report.html"
    write_text(output, page)
    print(f"report: {short_path(output)}")
