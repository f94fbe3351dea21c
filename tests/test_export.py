"""What a zip from `runs.py export` holds."""

import json
import os
import re
import time
import zipfile

from helpers import Project, record
from utils.records.snapshot import tampering

TOKEN = "hf_" + "Ab1" * 12
WRITER = """
    import os, subprocess, sys, torch
    from utils import get_run

    folder = get_run().path
    (folder / "tables").mkdir()
    (folder / "tables/scores.csv").write_text("a,1")
    torch.save(torch.ones(2), folder / "weights.pt")
    subprocess.run(["sh", "-c", "echo 1 > by_a_program.txt"], cwd=folder)
    with (folder / "huge.bin").open("wb") as file:
        file.truncate(101 << 20)
    (folder / "args.json").write_text('{"hub": "%s"}' % os.environ["HUB"])
    torch.save({"hub": os.environ["HUB"]}, folder / "args.pt")
"""


def unpacked(project, folder):
    said = project.runs("export", "outputs/a", "-o", "out.zip").out
    with zipfile.ZipFile(project / "out.zip") as archive:
        archive.extractall(folder)
    (run,) = (folder / "outputs").iterdir()
    return Project(run), said


def reproduce(run, **options):
    """From the zip's top, as its README says."""
    top = Project(run.root.parents[1])
    return top.run(run / "source/runs.py", "reproduce", run.root, **options).text


def holders_of(secret, folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return [file.name for file in files if secret.encode() in file.read_bytes()]


def test_the_files_that_the_run_wrote_are_held_or_named(project, tmp_path):
    project.write("writer.py", WRITER)
    project.run("runs.py", "start", "hydra.run.dir=outputs/a", "writer.py", env={"HUB": TOKEN})
    later = time.time() + 60
    os.utime(project.write("outputs/a/my_notes.txt", "private"), (later, later))
    run, said = unpacked(project, tmp_path)
    assert (run / "tables/scores.csv").read_text() == "a,1"
    assert (run / "by_a_program.txt").read_text() == "1\n"
    assert (run / "weights.pt").read_bytes() == (project / "outputs/a/weights.pt").read_bytes()
    assert json.loads((run / "args.json").read_text()) == {"hub": "REMOVED_SECRET"}
    for name, why in [("huge.bin", "its size"), ("args.pt", "a secret"), ("my_notes.txt", "after")]:
        assert not (run / name).exists()
        for text in (said, (tmp_path / "README.md").read_text()):
            assert any(name in line and why in line for line in text.splitlines())
    assert holders_of(TOKEN, tmp_path) == []


def test_a_secret_in_source_is_blanked_and_may_be_put_back(project, tmp_path):
    project.write("job.py", f"import math\nHUB = '{TOKEN}'\nprint(math.log(len(HUB)))")
    project.runs("start", "hydra.run.dir=outputs/a", "job.py")
    there, said = unpacked(project, tmp_path)
    assert "/source/job.py: a secret was taken out of line 2" in said
    assert holders_of(TOKEN, tmp_path) == []
    blank = reproduce(there, status=1)
    assert "put yours in place of REMOVED_SECRET" in blank and "tampered" not in blank
    there.edit("source/job.py", "REMOVED_SECRET", TOKEN)
    assert "SAME OUTPUT" in reproduce(there)
    there.edit("source/job.py", "log", "exp")
    digest = record(there.root)["attempts"][0]["source_digest"]
    assert tampering(there / "source", digest) == ["job.py was edited"]


def test_secrets_that_an_earlier_release_stored_do_not_get_out(project, tmp_path):
    project.write("job.py", "import sys\nprint('signed in with', *sys.argv[2::2])")
    project.runs("start", "hydra.run.dir=outputs/a", "job.py", "--key", "AAA", "--bbb", "CCC")
    stored = {b"AAA": TOKEN.encode(), b"bbb": b"db_pass", b"CCC": b"tr0ub4dor"}
    for name in ("run.json", "config.yaml", "command.sh", "train.log", ".hydra/overrides.yaml"):
        file = project / "outputs/a" / name
        file.write_bytes(re.sub(rb"\b(AAA|bbb|CCC)\b", lambda m: stored[m[0]], file.read_bytes()))
    project.runs("report", "-o", tmp_path / "report.html")
    (tmp_path / "shown.txt").write_text(project.runs("show", "outputs/a").out)
    there, said = unpacked(project, tmp_path / "zip")
    assert holders_of(TOKEN, tmp_path) == holders_of("tr0ub4dor", tmp_path) == []
    assert "ARGS_KEY" in said and "ARGS_DB_PASS" in said
    given = {"ARGS_KEY": TOKEN, "ARGS_DB_PASS": "tr0ub4dor"}
    assert "SAME OUTPUT" in reproduce(there, env=given)
