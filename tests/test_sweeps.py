import os
import shutil
import signal

import psutil
import pytest
import yaml

from helpers import assert_same_run, contents, record

NOISY = "experiment=noisy"
CTRL_C = "if (cfg.seed, run.step) == (0, 6) and (os := __import__('os')).getenv('CTRL_C'): "
CTRL_C += "os.killpg(0, 2)"


def sweep(project, *args, env=None):
    return project.start("train.py", "-m", "hydra.sweep.dir=s", *args, env=env)


def jobs(project):
    return sorted(path for path in (project / "s").glob("[0-9]*"))


def statuses(project):
    return [record(job)["status"] for job in jobs(project)]


@pytest.mark.parametrize("launch", [[], ["launch=local"]])
def test_a_sweep_is_frozen_and_ranked(project, launch):
    project.write("my data/t.csv", "x,y\n" + "".join(f"{i},{i > 30}\n" for i in range(60)))
    args = ["data=table", "data.path=my data/t.csv", "data.target=y", "epochs=5"]
    run = project.start("train.py", "-m", *args, "optimizer.lr=0,0.01", *launch)
    run.until(lambda: list(project.root.glob("outputs/*/*/source")))
    for name in ("train.py", "models/mlp.py", "utils/run/run.py", "configs/model/mlp.yaml"):
        project.write(name, "broken(")
    run.wait()
    (folder,) = project.root.glob("outputs/default/*")
    assert f"Winner: outputs/default/{folder.name}/1 " in run.out
    assert " -m " in (folder / "command.sh").read_text()
    command = (folder / "1/command.sh").read_text()
    assert "optimizer.lr=0.01" in command and " -m " not in command and "launch" not in command
    assert {file.name for file in folder.glob("1/*.png")} == {"curves.png", "memory.png"}
    assert "class MLP" in (folder / "1/source/models/mlp.py").read_text()
    assert not list(folder.rglob("__pycache__")) and not list(folder.rglob("t.csv"))


def test_failing_jobs_do_not_stop_the_rest(noisy):
    run = sweep(noisy, NOISY, "optimizer.lr=1e38,0.03", "batch_size=18,0").wait(1)
    assert "Traceback" not in run.text and "Winner: s/2 " in run.out
    assert "diverged" in (noisy / "s/0/train.log").read_text()
    assert "batch_size=0 must be" in (noisy / "s/1/train.log").read_text()
    assert "over other values" in sweep(noisy, NOISY, "seed=1,2").wait(1).err


def test_secrets_and_hydras_own_paths_in_a_sweep(project):
    settings = "token: null\nhere: ${hydra:runtime.cwd}\nseed: 0\nepochs"
    project.edit("configs/train.yaml", "seed: 0\nepochs", settings)
    env = {"MY_TOKEN": "hunter2-token", "TOKENIZER": "wordpieces"}
    sweep(project, "max_steps=1", "token=hunter2-token", "name=wordpieces", env=env).wait()
    project.train("single", "max_steps=1")
    for folder in ("s/0", "single"):
        config = yaml.safe_load((project / folder / "config.yaml").read_text())
        assert config["here"] == str(project.root)
    assert "name: wordpieces" in (project / "s/0/config.yaml").read_text()
    assert not any(b"hunter2" in f.read_bytes() for f in (project / "s").rglob("*") if f.is_file())
    assert "other values" in sweep(project, "max_steps=1", "optimizer.lr=1").wait(1).err


def test_a_killed_sweep_takes_its_workers_with_it(noisy, straight):
    run = sweep(noisy, NOISY, "seed=0,1", "launch=local", env={"FAULT": "train:9:pause"})
    workers = run.until((noisy / "reached").exists).descendants()
    os.kill(run.pid, signal.SIGKILL)
    run.wait(-9)
    assert len(workers) >= 2 and not psutil.wait_procs(workers, timeout=60)[1]
    noisy.runs("resume", "s")
    assert_same_run(straight, noisy / "s/0")


def test_ctrl_c_then_resume(noisy, straight):
    noisy.patch("scaler.update()\n", f"scaler.update()\n        {CTRL_C}\n")
    run = sweep(noisy, NOISY, "seed=1,0,2", env={"CTRL_C": "1"}).wait(130)
    assert statuses(noisy) == ["finished", "interrupted"] and "Traceback" not in run.text
    first = contents(noisy / "s/0")
    before, again = (
        contents(noisy / "s"),
        ["train.py", "-m", "hydra.sweep.dir=s", NOISY, "seed=1,0,2"],
    )
    assert "epochs: 4 -> 1" in noisy.refuses("runs.py", "resume", "s", "epochs=1")
    noisy.edit("configs/experiment/noisy.yaml", "0.03", "0.5")
    assert contents(noisy / "s") == before
    said = noisy.run(*again, "stop_at_step=19", status=1).err
    assert "edited (configs/experiment/noisy.yaml), so s goes on with its own" in said
    noisy.write("faults.py", "broken(")
    line = run.out.partition("To continue this sweep: ")[2].strip()
    noisy.run("--exec", "sh", "-c", f"{line} stop_at_step=null")
    assert statuses(noisy) == ["finished"] * 3 and contents(noisy / "s/0") == first
    assert_same_run(straight, noisy / "s/1")


def test_latest_resumes_the_whole_sweep_with_moved_data_and_own_resolvers(project):
    register = "OmegaConf.register_new_resolver('three', lambda: 3, replace=True)"
    project.at_import(f"from omegaconf import OmegaConf\n{register}")
    table = "x,y\n" + "".join(f"{i},{i > 30}\n" for i in range(60))
    project.write("t.csv", table)
    args = ["data=table", "data.path=t.csv", "data.target=y", "max_steps=${three:}", "seed=0,1"]
    project.run("train.py", "-m", "hydra.sweep.dir=outputs/s", *args, "stop_at_step=2", status=1)
    (project / "t.csv").rename(project / "moved.csv")
    project.write("other.csv", table + "0,True\n")
    assert "other values" in project.refuses("runs.py", "resume", "latest", "data.path=other.csv")
    project.runs("resume", "latest", "data.path=moved.csv", "stop_at_step=null")
    assert [record(project / f"outputs/s/{job}")["step"] for job in (0, 1)] == [3, 3]


def test_scores_of_another_metric_are_not_ranked(project):
    lines = sweep(project, "max_steps=1", "best.metric=loss,acc1").wait().out.splitlines()
    assert lines[-2].split()[:5] == ["-", "0", "finished", "-", "-"]


def test_ctrl_c_saves_jobs_that_run_side_by_side(noisy, straight):
    env = {"FAULT": "train:9:pause", "OMP_NUM_THREADS": "1"}
    run = sweep(noisy, NOISY, "seed=0,1,2,3", "launch=local", "workers=1", env=env)
    run.until(lambda: len(list(noisy.root.glob("s/*/checkpoints/step_00000004.pt"))) == 2)
    run.signal_group(signal.SIGINT)
    (noisy / "go").touch()
    run.wait(130)
    assert statuses(noisy) == ["interrupted"] * 2 and "Traceback" not in run.text
    noisy.runs("resume", "s")
    assert statuses(noisy) == ["finished"] * 4
    assert_same_run(straight, noisy / "s/0")


def test_a_search_goes_on_from_its_trials(noisy):
    args = [NOISY, "launch=optuna", "hydra.sweeper.n_trials=5", "name=é (1)"]
    args += ["hydra.sweeper.sampler.n_startup_trials=2"]
    noisy.patch("scaler.update()\n", "scaler.update()\n        assert run.path.name != '0'\n")
    sweep(noisy, *args).wait(1)
    assert statuses(noisy) == ["failed"] + ["finished"] * 4
    best = max(record(job)["metrics"]["val"]["acc1"] for job in jobs(noisy)[1:])
    assert f"best_value: {best}" in (noisy / "s/optimization_results.yaml").read_text()
    whole = shutil.move(noisy / "s", noisy / "whole")
    shutil.copytree(whole, noisy / "s", symlinks=True, ignore=shutil.ignore_patterns("[2-4]"))
    noisy.start("runs.py", "resume", "s", env={"FAULT": "train:7:SIGTERM"}).wait(1)
    assert statuses(noisy) == ["failed", "finished", "interrupted"]
    noisy.runs("resume", "s", status=1)
    for job in jobs(noisy)[1:]:
        assert_same_run(whole / job.name, job)


def test_a_missing_plugin_gives_its_install_command(project):
    project.edit("utils/launch/sweep.py", "optuna_sweeper", "absent_launcher")
    assert 'pip install -e ".[optuna]"' in project.refuses("train.py", "-m", "launch=optuna")
    assert "give launch=local" in project.refuses("train.py", "-m", "launch=joblib")
