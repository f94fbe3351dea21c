"""The data that a run reads is fingerprinted, and a change to it is said or refused."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from helpers import (
    Project,
    contents,
    fit,
    record,
    rows,
    write_images,
)
from utils.base.files import digest_of_files
from utils.records import inputs
from utils.records.changes import changed_inputs
from utils.records.inputs import fingerprints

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
    assert "the data has changed" in project.refuses("train.py", *TABLE, "hydra.run.dir=run")
    for command in (["runs.py", "resume", "run", "--inexact"], ["eval.py", "run"]):
        assert "examples that it trained on could be scored" in project.refuses(*command)
    assert (contents(project / "run/checkpoints"), rows(project / "run")) == before
    write_table(project, name="copy.csv")
    assert "changed" not in project.runs("resume", "run", "data.path=copy.csv").err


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
    writes = "open(cfg.notes, 'a').write('x'); torch.save(2, cfg.export)"
    before_training(noisy, writes + "; open(cfg.fresh, 'a').write('x'); open(cfg.prior).read()")
    noisy.train("run", NOISY, "stop_at_step=7", status=143)
    assert "changed" not in noisy.train("run", NOISY).err
    assert "IDENTICAL" in noisy.runs("reproduce", "run", "--quick").out
    noisy.write("prior.csv", "2")
    assert "data has changed (prior: prior.csv)" in noisy.run("eval.py", "run").err


def test_jobs_that_saw_different_data_have_no_winner(project):
    write_table(project)
    append = "__import__('os').system('echo 1,1,a >> t.csv')"
    project.patch("    run.restore_best()\n", f"    run.restore_best()\n    {append}\n")
    result = project.run("train.py", "-m", *TABLE, "seed=0,1")
    assert "No winner: the data changed between these jobs (data.path)" in result.out


MAPPED = """
import numpy as np, torch

def read(path, store):
    np.random.default_rng().random(9).tofile(f"{store}/lock.mdb")  # as LMDB does when it is opened
    rows = torch.tensor(np.memmap(path, "f4").reshape(-1, 2))
    return torch.utils.data.TensorDataset(rows, (rows[:, 0] > 0).long())
"""


def test_a_mapped_file_is_an_input_and_a_databases_lock_is_none(project):
    project.write("mapped.py", MAPPED)
    project.write("configs/data/mapped.yaml", "_target_: mapped.read\npath: rows.bin\nstore: db")
    project.write("db/data.mdb", "records")
    rows = torch.randn(400, 2).numpy()
    rows.tofile(project / "rows.bin")
    project.train("run", "data=mapped", "stop_at_step=2", status=143)
    assert "changed" not in project.train("run", "data=mapped", "stop_at_step=4", status=143).err
    rows[5, 1] += 1
    rows.tofile(project / "rows.bin")
    assert "data.path: rows.bin" in project.refuses("train.py", "data=mapped", "hydra.run.dir=run")


def test_a_lock_that_an_earlier_release_counted_is_no_change(tmp_path):
    for name in ("data.mdb", "lock.mdb"):
        (tmp_path / name).write_text(name)
    with_the_lock = digest_of_files(tmp_path, sorted(tmp_path.iterdir()))
    assert with_the_lock != inputs.fingerprint(tmp_path)
    attempt = {"inputs": {"data.path": with_the_lock}, "cwd": "/"}
    run = SimpleNamespace(sound_attempt=attempt, config={"data": {"path": str(tmp_path)}})
    assert changed_inputs(run, inputs.fingerprints(run.config)) == []
    (tmp_path / "data.mdb").write_text("other")
    assert changed_inputs(run, inputs.fingerprints(run.config)) == ["data.path"]


def scores(project, *args):
    return json.loads(project.run("eval.py", *args, "--json").out)


OWN = """
from pathlib import Path
import numpy as np

def read(source, beside_code=False):
    name = source.replace("@", ".csv")  # a way to name the file that no config check can see
    with open(Path(__file__).with_name(name) if beside_code else name) as file:
        return [(row[:1], int(row[1])) for row in np.loadtxt(file, "f4", delimiter=",")]
"""


@pytest.fixture
def own(project):
    project.write("own.py", OWN)
    project.write("configs/data/own.yaml", "_target_: own.read\nsource: t.csv")
    for name, count in (("t.csv", 40), ("other.csv", 30)):
        project.write(name, "".join(f"{i + 100 * (count == 30)},{i % 2}\n" for i in range(count)))
    return project


def test_a_path_under_any_key_is_an_input(own, tmp_path):
    own.train("run", "data=own", "max_steps=2")
    assert scores(own, "run", "data.source=other.csv")["examples"] == 30
    elsewhere = Project(tmp_path).run(own / "eval.py", own / "run", "--json")
    assert json.loads(elsewhere.out)["loss"] == record(own / "run")["metrics"]["test"]["loss"]


def test_a_change_to_data_that_the_config_does_not_name_is_said(own):
    args = ["data=own", "data.source=t@", "max_steps=4"]
    own.train("run", *args, "stop_at_step=1", status=143)
    assert "changed" not in own.train("run", *args, "stop_at_step=2", status=143).err
    own.edit("t.csv", "\n7,1", "\n7,0")
    assert "items have changed" in own.run("eval.py", "run", "--split", "train").err
    assert "data: items" in own.runs("reproduce", "run", status=1).out
    assert "the data has changed" in own.train("run", *args, status=1).err


def test_data_beside_the_code_is_explained(own):
    own.train("run", "data=own", "data.source=t@", "+data.beside_code=true", "max_steps=1")
    assert "not from __file__" in own.refuses("eval.py", "run")


def test_a_run_that_a_setting_names_counts_by_its_weights(lab):
    fit(lab, "pre")
    fit(lab, "probe", "pretrained=outputs/pre", "stop_at_step=2", status=143)
    assert re.search(
        r"uses +outputs/pre, through pretrained", lab.runs("show", "outputs/probe").out
    )
    assert re.search(r"used by +outputs/probe", lab.runs("show", "outputs/pre").out)
    assert "outputs/probe depends on" in lab.runs("delete", "outputs/pre", "--dry-run").out
    fit(lab, "pre", "max_steps=9")
    refusal = fit(lab, "probe", "pretrained=outputs/pre", status=1).err
    assert "the data has changed (pretrained" in refusal
    assert "as in RUN:encoder" in lab.refuses("train.py", "init_from=outputs/pre")
    assert "no weights fit" in lab.refuses("train.py", "init_from=outputs/pre:encoder")


def test_litter_is_no_data_and_a_refusal_names_the_file(project):
    write_images(project / "photos")
    args = ["data=folder", "data.path=photos", "data.size=8", "epochs=1"]
    project.train("run", *args)
    project.write("photos/cat/Thumbs.db", "x")
    assert "warning" not in project.run("eval.py", "run").text
    shutil.copy(project / "photos/cat/0.png", project / "photos/dog/new.png")
    assert "data.path: dog/new.png was added" in project.refuses("eval.py", "run")
