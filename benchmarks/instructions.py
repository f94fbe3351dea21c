"""LoRA on generated instructions: exact answers before and after, through a SIGKILL and a resume.

Further arguments go to train.py, such as model.name=HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import csv
import itertools
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from common import fresh_project, seconds_to_run

COLOURS = ["red", "green", "blue", "grey", "white", "black", "yellow", "brown"]
THINGS = ["kettle", "ladder", "violin", "bucket", "pillow", "hammer", "basket", "candle"]
PLACES = ["kitchen", "garden", "attic", "garage"]
HELD_OUT = 100


def write_instructions() -> None:
    """Three questions about a sentence. No held-out sentence is trained on, with any question."""
    draw, entries = random.Random(0), []
    for colour, thing, place, count in itertools.product(COLOURS, THINGS, PLACES, ("two", "six")):
        answers = {
            "Name the colour.": f"It is {colour}.",
            "Say where they are.": f"In the {place}.",
            "Write an order for them.": f"{thing}: {count}, {colour}",
        }
        question = draw.choice([*answers])
        sentence = f"We keep {count} {colour} {thing}s in the {place}."
        entries.append({"instruction": question, "input": sentence, "output": answers[question]})
    draw.shuffle(entries)
    for name, own in (("held_out", entries[:HELD_OUT]), ("train", entries[HELD_OUT:])):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))


def exact_answers(run: str) -> int:
    """What the model writes by itself, token by token."""
    greedy = ["task.temperature=0", "task.length=10"]
    seconds_to_run("predict.py", run, "held_out.jsonl", "-o", "answers.csv", *greedy)
    with Path("answers.csv").open() as file:
        return sum(row["prediction"] == row["expected"] for row in csv.DictReader(file))


def main() -> None:
    write_instructions()
    train = ["train.py", "experiment=finetune_lm", "data.path=train.jsonl", "holdout.test=0"]
    train += sys.argv[1:]
    seconds_to_run(*train, "max_steps=1", "optimizer.lr=0", "hydra.run.dir=before")
    print(f"before: {exact_answers('before')} of {HELD_OUT} held-out answers are exact", flush=True)
    train += ["epochs=3", "optimizer.lr=3e-3", "checkpoint.every_steps=20", "hydra.run.dir=after"]
    began = time.perf_counter()
    first = subprocess.Popen([sys.executable, *train], stdout=subprocess.DEVNULL)
    while first.poll() is None and not Path("after/checkpoints/step_00000060.pt").exists():
        time.sleep(1)
    first.kill()
    first.wait()
    seconds_to_run(*train)
    seconds, record = time.perf_counter() - began, json.loads(Path("after/run.json").read_text())
    resumed = record["attempts"][-1]["start_step"]
    print(f"{record['step']} steps in {seconds:.0f} s, killed and resumed from step {resumed}")
    print(f"after: {exact_answers('after')} of {HELD_OUT}")


if __name__ == "__main__":
    with fresh_project():
        main()
