"""`runs.py doctor`: whether this machine can keep both promises, and the fix if it cannot."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import UserError
from ..base.files import PACKAGE, ROOT, lacks_locks, make_symlink, try_lock, writing
from ..base.text import printable
from ..records.finding import default_outputs
from .check import Different, Script, first_step, kill_and_compare
from .resume import quoted

Finding = tuple[str, str]  # ok, note or FAIL, and the words
IS_LOCKED = f"import sys, {PACKAGE}.base.files as f; print(f.is_locked(f.Path(sys.argv[1])))"


def doctor(overrides: list[str], folder: Path | None) -> None:
    """Check this machine in about a minute: its GPUs, its filesystem, and a kill and resume."""
    folder = (folder or default_outputs()).absolute()
    overrides = quoted(overrides)
    os.chdir(ROOT)  # where the processes below find the machinery
    has_failed = False
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(
            prefix="doctor", dir=folder, ignore_cleanup_errors=True
        )
    with scratch as name:
        for check in (_devices(), _filesystem(Path(name)), _kill_and_resume(Path(name), overrides)):
            for mark, text in check:
                print(f"{mark:4}  {printable(text)}", flush=True)
                has_failed |= mark == "FAIL"
    sys.exit(int(has_failed))


def _devices() -> Iterator[Finding]:
    import torch

    from ..device import unused_gpu

    yield "ok", f"Python {platform.python_version()} and torch {torch.__version__}, {sys.platform}"
    if problem := unused_gpu():
        yield "FAIL", problem
    elif torch.cuda.is_available():
        cards = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        yield "ok", f"torch sees {', '.join(cards)}"
    elif torch.backends.mps.is_available():
        yield "note", "torch sees Apple's GPU, some of whose kernels cannot repeat their bits"
    else:
        yield "ok", "neither torch nor an NVIDIA driver offers a GPU, so runs use the CPU"


def _filesystem(folder: Path) -> Iterator[Finding]:
    file = folder / "lock"
    with try_lock(file) or file.open("rb"):
        asked = [sys.executable, "-c", IS_LOCKED, str(file)]
        answer = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
        if answer == "True":
            yield "ok", f"locks work in {folder.parent}"
        elif lacks_locks(file):
            fix = "on Lustre mount it with flock, and on NFS without nolock"
            yield (
                "note",
                f"{folder.parent} has no locks, so a resume after a kill waits 40 s; {fix}",
            )
        else:
            yield "FAIL", f"a lock in {folder.parent} goes unseen; put outputs/ on another disk"
    try:
        make_symlink(file, folder / "link")
        is_linked = (folder / "link").is_symlink()
    except OSError:
        is_linked = False
    if is_linked:
        yield "ok", "symbolic links work"
    else:
        fix = "; on Windows, Developer Mode allows them" if sys.platform == "win32" else ""
        yield "note", f"no symbolic links, so best.pt and last.pt are hard links or copies{fix}"


def _kill_and_resume(scratch: Path, overrides: list[str]) -> Iterator[Finding]:
    script = Script(["-m", f"{__package__}.trial"], overrides, [])
    try:
        first = first_step(script, scratch / "first")
        device = first.attempt["devices"][0]
        yield "ok", f"on {device}, a run was {kill_and_compare(script, first, scratch)}"
    except Different as difference:
        fix = "A resume does not give the same bits here; try device=cpu, or a newer torch."
        yield "FAIL", f"on {device}, a run was {difference}\n  {fix}"
    except UserError as error:
        yield "FAIL", f"a small run could not be checked: {error}"
