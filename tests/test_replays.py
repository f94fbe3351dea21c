"""A replay runs what the run ran, wherever and whenever it is started, or says what differs."""

import json
import re
import shutil

import torch

from helpers import (
    assert_same_run,
    assert_same_state,
    fit,
    record,
)
from utils.records import provenance

NOISY = "experiment=noisy"


def declare(project, text):
    project.edit("configs/train.yaml", "drop_last: false", f"{text}\ndrop_last: false")


def before_training(project, code):
    project.patch("    data = load_data(", f"    {code}\n    data = load_data(")


def test_code_from_outside_is_named_by_every_replay(noisy, tmp_path):
    (tmp_path / "lablib.py").write_text("SCALE = 1\n")
    noisy.edit("faults.py", "self.head(x) *", "self.head(x) * __import__('lablib').SCALE *")
    noisy.train("run", NOISY, env={"PYTHONPATH": str(tmp_path)})
    assert noisy.run("eval.py", "run").err == ""
    (tmp_path / "lablib.py").write_text("SCALE = -1.0\n")
    scored = noisy.run("eval.py", "run", "--json")
    assert re.search("NOT THE RECORDED SCORE: loss .*\n.*lablib.py, outside", scored.err)
    assert json.loads(scored.out)["matches_record"] is False
    verdict = noisy.runs("reproduce", "run", "--quick", status=1).out.partition("DIFFERENT")[2]
    assert "lablib.py has changed" in verdict and "first in model.blocks.0.0.weight" in verdict
    assert "lablib.py" in noisy.refuses("runs.py", "resume", "run", "epochs=5")


def test_an_edit_before_a_late_import_is_not_shown_as_intact(noisy):
    noisy.write("late.py", "")
    before_training(noisy, "open('late.py', 'w').write('x = 1'); import late")
    assert "late.py was edited before it was imported" in noisy.train("run", NOISY).err
    assert "not the late.py that ran" in noisy.runs("show", "run").out


def test_a_replay_has_the_runs_settings_in_any_shell(noisy, straight, tmp_path):
    declare(noisy, "plots: ${hydra:runtime.output_dir}/plots\nday: ${now:%s%f}")
    outside = tmp_path / "conf/experiment/far.yaml"
    outside.parent.mkdir(parents=True)
    text = (noisy / "configs/experiment/noisy.yaml").read_text()
    outside.write_text(text + "seed: ${oc.decode:${oc.env:TASK,5}}\n")
    args = ["--config-dir", tmp_path / "conf", "experiment=far"]
    noisy.run(
        "train.py", *args, "hydra.run.dir=run", "stop_at_step=7", env={"TASK": "0"}, status=143
    )
    sweep = ["-m", "hydra.sweep.dir=s", "stop_at_step=7"]
    noisy.run("train.py", *args, "day=1", *sweep[1:], "-m", env={"TASK": "0"}, status=1)
    shutil.rmtree(tmp_path / "conf")
    for name in ("run", "s"):
        noisy.runs("resume", name, "stop_at_step=null")
    for name in ("run", "s/0"):
        assert_same_run(straight, noisy / name)
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out


def test_what_a_copy_loses_is_restored(noisy, straight):
    noisy.train("run", NOISY, "stop_at_step=13", status=143)
    for name in ("checkpoints/best.pt", "checkpoints/last.pt", "data.json"):
        (noisy / "run" / name).unlink()
    (noisy / "run/run.json").write_text("")
    noisy.edit("run/config.yaml", "plain: false", "plain: true")
    scored = noisy.run("eval.py", "run", "--split", "val", "--json")
    assert json.loads(scored.out)["matches_record"] and "is not what the run had" in scored.err
    assert (noisy / "run/data.json").read_text() == (straight / "data.json").read_text()
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


def test_a_job_that_changes_directory_prints_a_command_that_works(noisy, straight):
    result = noisy.train(
        "run", NOISY, "hydra.job.chdir=true", env={"FAULT": "train:9:SIGTERM"}, status=143
    )
    noisy.run("--exec", "sh", "-c", result.out.splitlines()[-1])
    assert_same_run(straight, noisy / "run")


def test_quick_retrains_the_end_and_catches_untracked_state(noisy):
    noisy.train("run", NOISY, "patience=3")
    last = record(noisy / "run")["step"]
    output = noisy.runs("reproduce", "run", "--quick").out
    assert "IDENTICAL" in output and re.search(f"steps ({last - 1}|{last}) to {last},", output)
    noisy.train("alone", NOISY, "max_steps=1")
    assert "no earlier checkpoint" in noisy.runs("reproduce", "alone", "--quick").out
    noisy.patch("optimizer=optimizer, scheduler=scheduler,", "scheduler=scheduler,")
    before_training(noisy, "run.ignore('optimizer', 'scheduler')")
    noisy.train("untracked", NOISY)
    output = noisy.runs("reproduce", "untracked", "--quick", status=1).out
    assert "steps 19 to 20, 10% of the run" in output and "config: the same" in output
    changed = noisy.runs("reproduce", "untracked", "optimizer.lr=0.5", status=1).out
    assert "config: optimizer.lr: 0.03 -> 0.5" in changed


def test_packages_are_recorded_with_their_origins(tmp_path, monkeypatch):
    origins = {
        "fromgit": {
            "url": "https://me:pw@host.invalid/a.git",
            "vcs_info": {"vcs": "git", "commit_id": "abc"},
        },
        "local": {"url": "file:///lab/local", "dir_info": {}},
        "edited": {"url": "file:///lab/edited", "dir_info": {"editable": True}},
    }
    for name, origin in origins.items():
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    text = provenance.requirements("2.13.0+cu128")
    assert "fromgit @ git+https://host.invalid/a.git@abc " in text and "torch==2.13.0+cu128" in text
    assert "local @ file:///lab/local " in text and "\n-e file:///lab/edited " in text
    assert text.startswith("--extra-index-url https://download.pytorch.org/whl/cu128\n")
    (tmp_path / "requirements.txt").write_text(provenance.requirements(str(torch.__version__)))
    assert provenance.changed_packages(tmp_path) == []


def test_a_copy_that_lost_only_what_no_replay_needs(lab):
    fit(lab, "straight")
    fit(lab, "a", "stop_at_step=6", status=143)
    ignored = shutil.ignore_patterns(".*", "docs", "step_*.pt")
    copy = shutil.copytree(lab / "outputs/a", lab / "copy", ignore=ignored)
    (copy / "source/models/__init__.py").unlink()
    lab.runs("resume", "copy")
    assert_same_state(lab / "outputs/straight", copy)
    assert record(copy)["attempts"][-1]["changes"] == []
    shutil.rmtree(copy / "checkpoints")
    assert "only the scores were compared" in lab.runs("reproduce", "copy").out
