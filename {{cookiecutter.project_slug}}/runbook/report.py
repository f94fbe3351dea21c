"""`runs.py report`: one HTML file that needs nothing else."""

import base64
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from runbook.inspection import circumstances, code_difference, command_of, histories
from runbook.listing import run_table, select
from utils.errors import require
from utils.files import ROOT, write_text
from utils.plots import plot_curves
from utils.records import RunRecord, default_outputs
from utils.records.summary import Summary
from utils.text import format_value, short_path

CURVES, PICTURED = 10, 50  # the best so many runs are overlaid, and have pictures of their own


def _image(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode() if path.is_file() else ""


def _details(summary: Summary, settings: object, best: Summary, pictured: bool) -> dict[str, Any]:
    path = Path(summary.path)
    blocks: dict[str, list[str]] = {"Problem": [summary.problem or ""]}
    images = {}
    if summary.status != "damaged":
        run, reference = RunRecord.read(path), RunRecord.read(Path(best.path))
        blocks["Command"] = [command_of(path)]
        blocks["Settings that differ"] = [str(settings)]
        blocks["Changed between attempts"] = [t for a in run.data["attempts"] for t in a["changes"]]
        same_code = run.attempt["source_digest"] == reference.attempt["source_digest"]
        code = [] if same_code else code_difference(reference, run)
        code[200:] = ["... see `runs.py diff` for the rest"] if code[200:] else []
        for title, lines in ({"code": code} | circumstances(reference, run)).items():
            blocks[f"{title.capitalize()}, against the first run in the table"] = lines
        if pictured:
            images = {name: _image(path / f"{name}.png") for name in ("curves", "memory")}
    return {"name": short_path(path), "blocks": blocks, "images": images}


def write_report(places: list[str], filters: list[str], output: Path | None) -> None:
    """One self-contained HTML page: a sortable table, curves, memory, commands and differences."""
    import jinja2

    runs = sorted(select(places, filters), key=lambda run: (run.status == "damaged", run.rank))
    require(runs, "there are no runs to report on")
    table = run_table(runs)
    with tempfile.TemporaryDirectory() as scratch:
        plot_curves(histories(runs[:CURVES]), Path(scratch, "curves.png"))
        curves = _image(Path(scratch, "curves.png"))
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=ROOT.name,
        subtitle=f"{len(runs)} run(s), {datetime.now():%Y-%m-%d %H:%M}",
        table=[[format_value(value) for value in row] for row in table],
        curves_title="Curves" + f" of the first {CURVES} runs" * (len(runs) > CURVES),
        curves=curves,
        runs=[_details(run, table[n + 1][-1], runs[0], n < PICTURED) for n, run in enumerate(runs)],
    )
    output = output or default_outputs() / "report.html"
    write_text(output, page)
    print(f"report: {short_path(output)}")
