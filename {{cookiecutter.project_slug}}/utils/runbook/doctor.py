"""`runs.py doctor`: whether this machine can keep both promises, and the fix if it cannot."""

import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..base.files import PACKAGE, ROOT, lacks_locks, make_symlink, try_lock, writing
from ..base.text import printable
from ..records import RunRecord, default_outputs
from .relaunch import quoted
from .verdict import first_difference

Finding = tuple[str, str]  # ok, note or FAIL, and the words
IS_LOCKED = f"import sys, {PACKAGE}.base.files as f; print(f.is_locked(f.Path(sys.argv[1])))"


def doctor(overrides: list[str], folder: Path | None) -> None:
    """Check this machine in about a minute: its GPUs, its filesystem, and a kill and resume."""
    from ..launch.overrides import literal

    folder = (folder or default_outputs()).absolute()
    overrides = quoted(overrides)
    has_failed = False
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(
            prefix="doctor", dir=folder, ignore_cleanup_errors=True
        )
    with scratch as name:
        commands = {
            Path(name, run): [*overrides, f"hydra.run.dir={literal(Path(name, run))}"]
            for run in ("straight", "killed")
        }
        for check in (_devices(), _filesystem(Path(name)), _kill_and_resume(commands)):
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
        answer = subprocess.run(asked, cwd=ROOT, capture_output=True, text=True).stdout.strip()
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


def _start(args: list[str]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", f"{__package__}.trial", *args]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def _train(args: list[str]) -> str | None:
    """Returns what went wrong."""
    process = _start(args)
    errors = process.communicate()[1].decode(errors="replace")
    return errors.strip()[-1500:] if process.returncode else None


def _kill_and_resume(commands: dict[Path, list[str]]) -> Iterator[Finding]:
    straight, killed = commands
    if problem := _train(commands[straight]):
        yield "FAIL", f"a small run failed: {problem}"
        return
    with _start(commands[killed]) as process:
        while process.poll() is None and not (killed / "checkpoints/last.pt").exists():
            time.sleep(0.01)
        if process.poll() is None:  # on Windows, an environment's python only starts the real one
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    if problem := _train(commands[killed]):
        yield "FAIL", f"a killed run did not resume: {problem}"
        return
    run, again = RunRecord.read(straight), RunRecord.read(killed)
    device, step = run.attempt["devices"][0], again.attempt["start_step"]
    if difference := first_difference(run, again):
        fix = "Runs still resume here, but not to the same bits; try device=cpu, or a newer torch"
        yield "FAIL", f"on {device}, a killed run ended differently: {difference}. {fix}."
    elif not 0 < step < again.data["step"]:
        yield "FAIL", "the kill missed the run; try again with a higher max_steps"
    else:
        yield (
            "ok",
            f"on {device}, a run was killed, resumed from step {step}, and gave the same bits",
        )
