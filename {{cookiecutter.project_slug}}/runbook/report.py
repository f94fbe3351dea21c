"""`runs.py report`: one HTML file that needs nothing else."""

import base64
import tempfile
from collections.abc import Sequence
from datetime import datetime
from html import escape
from pathlib import Path
from string import Template

from runbook.inspection import circumstances, code_difference, command_of, histories
from runbook.listing import run_table, select
from utils.errors import require
from utils.files import ROOT, write_text
from utils.plots import plot_curves
from utils.records import RunRecord, default_outputs
from utils.records.summary import Summary
from utils.text import format_value, short_path

CURVES, PICTURED = 10, 50  # the best so many runs are overlaid, and have pictures of their own


def _image(path: Path, about: str) -> str:
    if not path.is_file():
        return ""
    data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{about}" src="data:image/png;base64,{data}">'


def _block(title: str, lines: Sequence[str]) -> str:
    text = escape("\n".join(lines))
    return f"<h4>{escape(title)}</h4><pre>{text}</pre>" if text else ""


def _table(table: list[list[object]]) -> str:
    rows = ["<thead><tr>", *(f"<th><button>{name}</button></th>" for name in table[0]), "</thead>"]
    for number, row in enumerate(table[1:]):
        cells = [escape(format_value(value)) for value in row]
        cells[0] = f'<a href="#run-{number}">{cells[0]}</a>'
        rows.append(f'<tr class="{cells[1]}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>')
    return f"<table>{''.join(rows)}</table>"


def _details(number: int, summary: Summary, settings: object, best: Summary) -> str:
    path = Path(summary.path)
    parts = [_block("Problem", [summary.problem or ""])]
    if summary.status != "damaged":
        run, reference = RunRecord.read(path), RunRecord.read(Path(best.path))
        parts.append(_block("Command", [command_of(path)]))
        parts.append(_block("Settings that differ", [str(settings)]))
        changes = [text for attempt in run.data["attempts"] for text in attempt["changes"]]
        parts.append(_block("Changed between attempts", changes))
        same_code = run.attempt["source_digest"] == reference.attempt["source_digest"]
        code = [] if same_code else code_difference(reference, run)
        code[200:] = ["... see `runs.py diff` for the rest"] if code[200:] else []
        for title, lines in ({"code": code} | circumstances(reference, run)).items():
            parts.append(_block(f"{title.capitalize()}, against the first run in the table", lines))
        if number < PICTURED:
            parts += [_image(path / f"{name}.png", name) for name in ("curves", "memory")]
    title = f"<summary>{escape(short_path(path))}</summary>"
    return f'<details id="run-{number}"{" open" * (not number)}>{title}{"".join(parts)}</details>'


def write_report(places: list[str], filters: list[str], output: Path | None) -> None:
    """One self-contained HTML page: a sortable table, curves, memory, commands and differences."""
    runs = sorted(select(places, filters), key=lambda run: (run.status == "damaged", run.rank))
    require(runs, "there are no runs to report on")
    table = run_table(runs)
    with tempfile.TemporaryDirectory() as scratch:
        plot_curves(histories(runs[:CURVES]), Path(scratch, "curves.png"))
        curves = _image(Path(scratch, "curves.png"), "curves")
    page = Template(Path(__file__).with_name("report.html").read_text("utf-8")).substitute(
        title=escape(ROOT.name),
        subtitle=f"{len(runs)} run(s), {datetime.now():%Y-%m-%d %H:%M}",
        table=_table(table),
        curves_title="Curves" + f" of the first {CURVES} runs" * (len(runs) > CURVES),
        curves=curves,
        details="\n".join(
            _details(n, run, table[n + 1][-1], runs[0]) for n, run in enumerate(runs)
        ),
    )
    output = output or default_outputs() / "report.html"
    write_text(output, page)
    print(f"report: {short_path(output)}")
