"""`runs.py report`: one HTML file that needs nothing else. report.js explains the page."""

import json
import signal
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from ...base.errors import UserError, require
from ...base.files import ROOT, write_text
from ...base.signals import STOP_SIGNALS
from ...base.text import short_path
from ...records.finding import default_outputs
from ..listing import choose, select
from .data import page_data

_HERE = Path(__file__).parent
_PAUSE_SECONDS = 2


def write_report(
    places: list[str],
    filters: list[str],
    output: Path | None,
    watch: bool = False,
    by: str | None = None,
    mode: str | None = None,
    best: bool = False,
) -> None:
    """One self-contained HTML page: failures, the ranking, curves, differences, and each run."""
    output = output or default_outputs() / "report.html"
    choice = choose(places, by, mode, best)
    if not watch:
        runs = select(places, filters, choice)
        require(runs, "there are no runs to report on")
        _write_page(output, _show_call(page_data(runs)), None)
        print(f"report: {short_path(output)}")
        return
    # A page that was opened from a file cannot fetch another, but it can load a script.
    feed = output.parent / f"{output.name}.js"
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.default_int_handler)
    try:
        _follow(lambda: page_data(select(places, filters, choice)), output, feed)
    except KeyboardInterrupt:
        pass
    finally:
        feed.unlink(missing_ok=True)  # which tells the page that nothing more will come


def _follow(read: Callable[[], dict[str, Any]], output: Path, feed: Path) -> None:
    shown = None
    while True:
        began = time.monotonic()
        try:
            data = read()
        except (UserError, OSError) as error:  # a run may be deleted while it is being read
            if shown is None:
                raise
            print(f"not updated: {error}", flush=True)
        if data != shown:
            call = _show_call(data)
            write_text(feed, call)  # first, or a page that is opened at once would give up on it
            _write_page(output, call, feed)
            if shown is None:
                print(f"report: {short_path(output)}")
                print("It follows the runs until you press Ctrl-C.", flush=True)
            shown = data
        # The runs need the processor more than their report does.
        time.sleep(max(_PAUSE_SECONDS, 4 * (time.monotonic() - began)))


def _show_call(data: dict[str, Any]) -> str:
    """JavaScript that hands the data to the page. With no < in it, no text can end the script."""
    written = f"{datetime.now():%Y-%m-%d %H:%M:%S}"
    text = json.dumps(data | {"written": written}, separators=(",", ":"), default=str)
    return "show({});".format(text.replace("<", "\\u003c"))


def _write_page(output: Path, show_call: str, feed: Path | None) -> None:
    import jinja2

    try:
        from plotly.offline import get_plotlyjs
    except ModuleNotFoundError as error:
        raise UserError("the report needs plotly: pip install -e .") from error

    files = [_HERE / f"{name}.js" for name in ("charts", "filter", "selection", "text", "report")]
    template = jinja2.Template((_HERE / "report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        title=ROOT.name,
        feed=feed.name if feed else "",
        style=(_HERE / "report.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *(file.read_text("utf-8") for file in files), show_call],
    )
    write_text(output, page)
