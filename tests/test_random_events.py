"""Random sequences of ordinary events. Each command gives the straight result, or says why not.

LIVES=50 pytest tests/test_life.py tries more of them than CI does.
"""

import json
import os
import random
import shutil
from dataclasses import dataclass, field

import pytest

from helpers import assert_same_run, record, rows

TABLE = "x,z,y\n" + "".join(
    f"{i * 37 % 101},{i % 7},{'ab'[i * 37 % 101 > 50]}\n" for i in range(90)
)
ARGS = ["data=table", "data.path=t.csv", "data.target=y", "model.hidden=[8]", "model.dropout=0.2"]
ARGS += ["batch_size=16", "scheduler=constant", "log_every=3", "checkpoint.every_steps=2"]
PER_EPOCH = 5


@dataclass
class Life:
    """The world as the test knows it to be, beside the real project."""

    project: object
    chance: random.Random
    folder: str = "run0"
    epochs: int = 3
    is_edited: bool = False
    has_other_data: bool = False
    story: list = field(default_factory=list)

    def state(self):
        return record(self.project / self.folder)

    def train(self, *more, fault="none:0:none"):
        before = self.state()
        args = [*ARGS, f"epochs={self.epochs}", *more]
        process = self.project.start_training(self.folder, *args, env={"FAULT": fault}).wait(...)
        after = self.state()
        if "finished already" in process.out:
            assert after == before
        elif self.has_other_data and before.get("saved_step"):
            assert "the data has changed" in process.err and after["step"] == before["step"]
            assert after["metrics"] == before["metrics"]
        elif self.is_edited and not after["attempts"][-1]["false_start"]:
            assert "goes on with its own" in process.err
        assert "Traceback" not in process.text

    def stop(self):
        self.train(f"stop_at_step={self.state()['step'] + self.chance.randint(1, 6)}")

    def kill(self):
        place = self.chance.choice(["os.rename@step_", "os.rename@run.json", "open@metrics.jsonl"])
        self.train(fault=f"{place}:{self.chance.randint(1, 3)}:SIGKILL")

    def start_and_think_better_of_it(self):
        self.train(fault="open@t.csv:3:SIGINT")

    def edit_or_undo(self):
        names = ["nn.ReLU()", "nn.Tanh()"]
        self.project.edit("models/mlp.py", *(names[::-1] if self.is_edited else names))
        self.is_edited = not self.is_edited

    def change_or_restore_the_data(self):
        self.has_other_data = not self.has_other_data
        self.project.write("t.csv", TABLE + "5,5,a\n" * self.has_other_data)

    def copy_without_links(self):
        def links(folder, names):
            return [name for name in names if os.path.islink(os.path.join(folder, name))]

        source, self.folder = self.project / self.folder, f"run{len(self.story)}"
        shutil.copytree(source, self.project / self.folder, ignore=links)

    def extend(self):
        self.epochs += 1
        self.stop()

    def evaluate(self):
        process = self.project.start("eval.py", self.folder, "--split", "val", "--json").wait(...)
        if self.has_other_data:
            assert "the data has changed" in process.err and not process.out
            return
        scores = json.loads(process.out)
        recorded = [r for r in rows(self.project / self.folder) if r["step"] == scores["step"]]
        assert any(row["split"] == "val" and row["loss"] == scores["loss"] for row in recorded)


EVENTS = [Life.stop, Life.kill, Life.start_and_think_better_of_it, Life.edit_or_undo, Life.extend]
EVENTS += [Life.change_or_restore_the_data, Life.copy_without_links, Life.evaluate]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIVES", 3))))
def test_a_life(noisy, seed):
    noisy.at_import("import faults")
    noisy.write("t.csv", TABLE)
    life = Life(noisy, random.Random(seed))
    noisy.train(life.folder, *ARGS, "epochs=3", f"stop_at_step={PER_EPOCH + 1}", status=143)
    for event in life.chance.sample(EVENTS, len(EVENTS)) + life.chance.choices(EVENTS, k=3):
        life.story.append(event.__name__)
        print(event.__name__)
        event(life)
    if life.is_edited:
        life.edit_or_undo()
    if life.has_other_data:
        life.change_or_restore_the_data()
    life.train()
    noisy.train("straight", *ARGS, f"epochs={life.epochs}")
    assert_same_run(noisy / "straight", noisy / life.folder)
