"""A run cannot lie when the world changes around it."""

import json
import os
import random
import re
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
import yaml
from utils.seed import seed_host

from helpers import assert_same_run, contents, load, need, record, rows, torchrun
from utils.records import provenance
from utils.records.inputs import fingerprints
from utils.records.redact import is_secret

NOISY = "experiment=noisy"
LINES = [f"{i * 37 % 101},{i % 7},{'ab'[i * 37 % 101 > 50]}\n" for i in range(90)]
TABLE = ["data=table", "data.path=t.csv", "data.target=y", "batch_size=16", "epochs=4"]


def write_table(project, lines=LINES, name="t.csv"):
    project.write(name, "x,z,y\n" + "".join(lines))


def declare(project, text):
    project.edit("configs/train.yaml", "drop_last: false", f"{text}\ndrop_last: false")


def before_training(project, code):
    project.patch("    data = load_data(", f"    {code}\n    data = load_data(")


@pytest.mark.parametrize(
    "lines", [[*LINES, "1,1,a\n"], LINES[1:], [LINES[1], LINES[0], *LINES[2:]]], ids=len
)
def test_held_out_splits_are_not_cut_anew(project, lines):
    write_table(project)
    project.train("run", *TABLE, "stop_at_step=7", status=143)
    before = contents(project / "run/checkpoints"), rows(project / "run")
    write_table(project, lines)
    for command in (["train.py", *TABLE, "hydra.run.dir=run"], ["eval.py", "run"]):
        assert "examples that it trained on could be scored" in project.refuses(*command)
    assert (contents(project / "run/checkpoints"), rows(project / "run")) == before
    write_table(project, name="copy.csv")
    assert "changed" not in project.runs("resume", "run", "data.path=copy.csv").err


def test_an_attempt_without_a_step_is_not_the_runs_own(noisy, straight):
    noisy.train("run", NOISY, "stop_at_step=7", status=143)
    noisy.edit("faults.py", "nn.Flatten(), nn.Tanh()", "nn.Flatten(), nn.Sigmoid()")
    for action in ("SIGINT", "SIGKILL"):
        noisy.train("run", NOISY, env={"FAULT": f"item:3:{action}"}, status=None)
    assert json.loads(noisy.run("eval.py", "run", "--split", "val", "--json").out)["matches_record"]
    noisy.runs("resume", "run")
    assert_same_run(straight, noisy / "run")
    config = (noisy / "run/config.yaml").read_text()
    noisy.runs("resume", "run", "epochs=9", "device=cuda:7", status=1)
    assert_same_run(straight, noisy / "run")
    assert (noisy / "run/config.yaml").read_text() == config


def test_each_library_has_a_stream_of_its_own():
    agreeing = np.zeros(3)
    for item in range(2000):
        seed_host(0, "item", 0, item)
        coins = np.array(
            [torch.randint(2, ()).item(), np.random.randint(2), random.getrandbits(32) % 2]
        )
        agreeing += coins == np.roll(coins, 1)
    assert all(900 < count < 1100 for count in agreeing)


def test_a_file_is_an_input_wherever_and_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run").mkdir()
    for name in ("a.npy", "vocab", "run/out.txt", "default"):
        (tmp_path / name).write_text("1")
    spellings = ["a.npy", "~/a.npy", "$HOME/a.npy", "*.npy", f"file://{tmp_path}/a.npy", "vocab"]
    settings = {"model": {"parts": [{"weights": spellings}]}, "name": "default", "mark": "."}
    settings |= {"out": "run/out.txt", "separator": "/"}
    before = fingerprints(settings, own_folder=tmp_path / "run")
    assert list(before) == [f"model.parts.0.weights.{n}" for n in range(6)]
    for name in ("a.npy", "vocab"):
        (tmp_path / name).write_text("2")
    assert not before.items() & fingerprints(settings).items()


def test_predict_spares_data_named_with_a_tilde(project):
    write_table(project)
    write_table(project, name="new.csv")
    project.edit("configs/data/table.yaml", "path: ??? # CSV", "path: ~/t.csv # CSV")
    env = {"HOME": str(project.root)}
    project.train("run", "data=table", "data.target=y", "epochs=1", env=env)
    result = project.run("predict.py", "run", "new.csv", "-o", "t.csv", env=env, status=1)
    assert "names the run's data" in result.err


def test_files_that_the_run_writes_are_not_inputs(noisy):
    declare(noisy, "notes: notes.csv\nexport: old.pt\nfresh: new.csv\nprior: prior.csv")
    for name in ("notes.csv", "old.pt", "prior.csv"):
        noisy.write(name, "1")
    writes = "open(cfg.notes, 'a').write('x'); torch.save(run.step, cfg.export)"
    before_training(noisy, writes + "; open(cfg.fresh, 'a').write('x'); open(cfg.prior).read()")
    noisy.train("run", NOISY, "stop_at_step=7", status=143)
    assert "changed" not in noisy.train("run", NOISY).err
    assert "IDENTICAL" in noisy.runs("reproduce", "run", "--quick").out
    noisy.write("prior.csv", "2")
    assert "data has changed (prior: prior.csv)" in noisy.run("eval.py", "run").err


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
    assert "lablib.py" in noisy.runs("resume", "run", "epochs=5").err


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
    noisy.run("train.py", *args, "day=1", *sweep[1:], "-m", env={"TASK": "0"}, status=143)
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


def test_jobs_that_saw_different_data_have_no_winner(project):
    write_table(project)
    project.patch("    return execute(train, cfg)", APPEND)
    result = project.run("train.py", "-m", *TABLE, "seed=0,1")
    assert "No winner: the data changed between these jobs (data.path)" in result.out


APPEND = """    execute(train, cfg)
    __import__("os").system("echo 1,1,a >> t.csv")"""


def test_quick_retrains_the_end_and_catches_untracked_state(noisy):
    noisy.train("run", NOISY, "patience=3")
    last = record(noisy / "run")["step"]
    output = noisy.runs("reproduce", "run", "--quick").out
    assert "IDENTICAL" in output and re.search(f"steps ({last - 1}|{last}) to {last},", output)
    noisy.train("alone", NOISY, "max_steps=1")
    assert "no earlier checkpoint" in noisy.runs("reproduce", "alone", "--quick").out
    noisy.patch("optimizer=optimizer, scheduler=scheduler,", "scheduler=scheduler,")
    noisy.train("untracked", NOISY)
    output = noisy.runs("reproduce", "untracked", "--quick", status=1).out
    assert "steps 19 to 20, 10% of the run" in output and "config: the same" in output
    changed = noisy.runs("reproduce", "untracked", "optimizer.lr=0.5", status=1).out
    assert "config: optimizer.lr: 0.03 -> 0.5" in changed


@pytest.mark.parametrize(("where", "step"), [("eval:8:raise", 20), ("item:260:raise", None)])
def test_an_error_while_the_state_is_whole_saves_first(noisy, straight, where, step):
    args = [NOISY, "checkpoint.every_steps=null"]
    noisy.train("run", *args, env={"FAULT": where}, status=1)
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] == (step or 12)
    noisy.train("run", *args)
    assert_same_run(straight, noisy / "run")


def test_a_killed_loader_worker_saves_first(noisy, straight):
    args = [NOISY, "checkpoint.every_steps=null"]
    run = noisy.start_training("run", *args, "workers=1", env={"FAULT": "train:3:pause"})
    for worker in run.until((noisy / "reached").exists).descendants():
        worker.kill()
    (noisy / "go").touch()
    run.wait(1)
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] >= 2
    noisy.train("run", *args)
    assert_same_run(straight, noisy / "run")


def test_one_ranks_bad_item_saves_for_all(noisy):
    env = {"FAULT": "item:65:raise", "FAULT_RANK": "1"}
    torchrun(noisy, 2, NOISY, "checkpoint.every_steps=null", "hydra.run.dir=run", env=env).wait(
        None
    )
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] > 0


def test_a_hang_up_saves_unless_it_is_ignored(noisy, straight):
    need("nohup")
    env = {"FAULT": "train:13:SIGHUP"}
    noisy.train("run", NOISY, env=env, status=128 + signal.SIGHUP)
    assert load(noisy / "run")["step"] == 7
    noisy.run("--exec", "nohup", sys.executable, "train.py", NOISY, "hydra.run.dir=run", env=env)
    assert_same_run(straight, noisy / "run")


def test_which_settings_are_secrets():
    for key in ("data.api_key", "hf_token", "db.password", "tracker.apiKey", "client_secret"):
        assert is_secret(key, "abc123")
    for key in ("max_tokens", "tokenizer", "pad_token", "data.key", "sort_key", "author"):
        assert not is_secret(key, "abc123")
    assert is_secret("data.url", "https://me:pw@host/x") and not is_secret("use_token", True)


def test_secrets_stay_out_and_are_taken_afresh(noisy, straight):
    declare(noisy, "service: {api_key: null, password: hunter2-yaml, max_tokens: 12345678}")
    said = "__import__('logging').info(f'{cfg.service} {__import__(\"os\").getenv(\"MY_TOKEN\")}')"
    before_training(noisy, f"assert cfg.service.api_key.startswith('hunter2'); {said}")
    env = {"MY_TOKEN": "hunter2-env"}
    args = [NOISY, "service.api_key=hunter2", "stop_at_step=7"]
    first = noisy.train("outputs/run", *args, env=env, status=143)
    noisy.run("train.py", "-m", *args, env=env, status=143)
    assert "SERVICE_API_KEY" in noisy.refuses("runs.py", "resume", "outputs/run")
    again = ["runs.py", "resume", "outputs/run", "service.api_key=hunter2 (new)"]
    noisy.run(*again, env={"SERVICE_PASSWORD": "hunter2-other"})
    assert_same_run(straight, noisy / "outputs/run")
    noisy.run("eval.py", "outputs/run")
    noisy.runs("report")
    for file in (noisy / "outputs").rglob("*"):
        assert file.is_dir() or file.name == "train.py" or b"hunter2" not in file.read_bytes(), file
    config = yaml.safe_load((noisy / "outputs/run/config.yaml").read_text())
    assert config["service"]["max_tokens"] == 12345678 and "hunter2" not in first.text
    for command in (["eval.py"], ["predict.py"], ["runs.py", "resume"], ["runs.py", "reproduce"]):
        assert "This runs code" in noisy.run(*command, "--help").out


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


def test_the_projects_own_test_catches_a_metric_with_state(project):
    old = "        return means\n"
    project.edit(
        "tasks/classify.py", old, "        return means | {'seen': vars(self).pop('seen')}\n"
    )
    counter = "vars(self).setdefault('counter', iter(range(999)))"  # a plain number is restored
    count = f"        self.seen = next({counter})\n        acc1, acc5 ="
    project.edit("tasks/classify.py", "        acc1, acc5 =", count)
    env = {"TRAIN_ARGS": "train.py", "PATH": os.environ["PATH"]}
    result = project.run("--exec", sys.executable, "-m", "pytest", env=env, status=1)
    assert "passed to run.track()" in result.out
