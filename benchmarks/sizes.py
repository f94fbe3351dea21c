"""Each reader at a usual size and at ten times that, under a cap. Give names for only some.

A run is stopped half way through its 20 steps, resumed to its validation and test, and evaluated.
"""

import io
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from common import fresh_project
from tables import mixed, write

CAPS = {resource.RLIMIT_DATA: 4 << 30, resource.RLIMIT_CPU: 600}
LANGUAGE = ["task=language", "model=gpt", "model.layers=1", "model.heads=1", "model.width=16"]
random = np.random.default_rng(0)


def table(size: int) -> list[str]:
    write(mixed, size)
    return ["data=table", "data.path=t.csv", "data.target=y"]


def idx(count: int) -> list[str]:
    Path("idx").mkdir(exist_ok=True)
    for name, shape in {"images-idx3": (count, 28, 28), "labels-idx1": (count,)}.items():
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        values = random.integers(256 if len(shape) > 1 else 10, size=shape, dtype=np.uint8)
        Path(f"idx/train-{name}-ubyte").write_bytes(header + values.tobytes())
    return ["data=idx", "data.path=idx"]


def folder(count: int) -> list[str]:
    jpeg = io.BytesIO()
    Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(jpeg, "JPEG")
    for number in range(count):
        path = Path(f"images/{number % 10}/{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg.getvalue())
    return ["data=folder", "data.path=images"]


def _letters(count: int) -> bytes:
    return random.choice(np.frombuffer(b"etaoinshr  ", np.uint8), count).tobytes()


def text(size: int) -> list[str]:
    Path("book.txt").write_bytes(_letters(size))
    return ["data=text", "data.path=book.txt", *LANGUAGE]


def tokens(count: int) -> list[str]:
    random.integers(256, size=count, dtype=np.uint16).tofile("tokens.bin")
    return ["data=tokens", "data.path=tokens.bin", "data.vocab_size=256", *LANGUAGE]


def jsonl(lines: int) -> list[str]:
    with Path("texts.jsonl").open("w") as file:
        for _ in range(lines):
            print(json.dumps({"text": _letters(300).decode()}), file=file)
    # Scoring a vocabulary of 50,257 would hide the reader.
    few = ["holdout.val=0.002", "holdout.test=0.002", "batch_size=8"]
    reader = ["data=jsonl", "data.path=texts.jsonl", "data.tokenizer=distilbert/distilgpt2"]
    return [*reader, *LANGUAGE, *few]


USUAL: dict[Callable[[int], list[str]], int] = {
    table: 10**7,
    idx: 60_000,
    folder: 10_000,
    text: 2 * 10**6,
    tokens: 10**7,
    jsonl: 10_000,
}


def _apply_caps() -> None:
    for kind, cap in CAPS.items():
        resource.setrlimit(kind, (cap, cap))


def cost(*arguments: str, status: int = 0) -> str:
    with Path("output.txt").open("w") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=_apply_caps)
    _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(Path("output.txt").read_text())
    return f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    known = {make.__name__: make for make in USUAL}
    with fresh_project():
        for name in sys.argv[1:] or known:
            for size in (USUAL[known[name]], 10 * USUAL[known[name]]):
                settings = known[name](size)
                start = cost("train.py", *settings, "max_steps=20", "stop_at_step=10", status=143)
                resume, score = cost("runs.py", "resume", "latest"), cost("eval.py", "latest")
                print(f"{name} {size:,}: start {start}; resume {resume}; eval {score}", flush=True)
