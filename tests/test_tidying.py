"""No command loses work: what `delete` and `prune` remove, where runs may lie, and `latest`."""

import os
import time

from utils.records.written import contents_of

WRITES = """\
    (run.path / "plots/.new").mkdir(parents=True, exist_ok=True)
    (run.path / "plots/.new/a.txt").write_text("a")
    (run.path / "plots/.new").rename(run.path / "plots/final")
    (run.path / "result.txt").write_text("1")
    torch.save(encoder.state_dict(), run.path / "encoder.pt")
    with open(run.path / "shared.csv", "a") as file:
        file.write("one more row")
    sgd = """


def names(paths, folder):
    return {path.relative_to(folder).as_posix() for path in paths}


def test_a_killed_runs_files_are_told_from_the_users(lab, tmp_path):
    folder = tmp_path / "results"  # torch.save writes unseen only to a path of ASCII letters
    folder.mkdir()
    (folder / "shared.csv").write_text("there before the run")
    lab.edit("fit.py", "    sgd = ", WRITES)
    live = lab.start("fit.py", f"hydra.run.dir={folder}", env={"FAULT": "train:6:pause"})
    live.until((lab / "reached").exists)
    during = {"analysis.ipynb", "plots/mine.png", "checkpoints/paper.pt", "source/idea.py"}
    for name in during:
        (folder / name).write_text("put there while it ran")
    live.end()
    os.utime(folder / "result.txt", (time.time() + 60,) * 2)
    contents = contents_of(folder)
    assert names(contents.users, folder) == during | {"shared.csv", "result.txt"}
    assert {"encoder.pt", "plots/final/a.txt", "source/fit.py"} < names(contents.written, folder)
