"""Secrets stay out of a run's folder."""

import os
import stat
import zipfile
from unittest import mock

import pytest
import yaml

from helpers import TEMPLATE, assert_same_run, commit_all, fit
from utils.records.redact import (
    blank,
    blank_source,
    is_secret,
    scrub,
    scrub_yaml,
    secrets_in,
    without_credentials,
)

NOISY = "experiment=noisy"
RANDOM = "k3J9x0Qw7Lm2Zp5A" * 2 + "u7Yt"
COMMIT = "d18d899" + "0a1b2c" * 5 + "fff"


@pytest.fixture(autouse=True)
def forget_secrets():
    with (
        mock.patch.dict(os.environ),
        mock.patch("utils.records.redact._stand_ins", {}),
        mock.patch("utils.records.redact._in_source", set()),
    ):
        yield


def declare(project, text):
    project.edit("configs/train.yaml", "drop_last: false", f"{text}\ndrop_last: false")


def before_training(project, code):
    project.patch("    data = load_data(", f"    {code}\n    data = load_data(")


def test_which_settings_are_secrets():
    for key in ("data.api_key", "hf_token", "db.password", "tracker.apiKey", "client_secret"):
        assert is_secret(key, "abc123")
    for key in ("max_tokens", "tokenizer", "pad_token", "data.key", "sort_key", "author"):
        assert not is_secret(key, "abc123")
    assert not is_secret("use_token", True)


def test_secrets_stay_out_and_are_taken_afresh(noisy, straight):
    declare(noisy, "service: {api_key: null, password: hunter2-yaml, max_tokens: 12345678}")
    said = "__import__('logging').info(f'{cfg.service} {__import__(\"os\").getenv(\"MY_TOKEN\")}')"
    before_training(noisy, f"assert cfg.service.api_key.startswith('hunter2'); {said}")
    env = {"MY_TOKEN": "hunter2-env"}
    args = [NOISY, "service.api_key=hunter2", "stop_at_step=7"]
    first = noisy.train("outputs/run", *args, env=env, status=143)
    noisy.run("train.py", "-m", *args, env=env, status=1)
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


def test_a_secret_is_told_from_a_setting():
    settings = {"d_token": 8, "pool_token": "mean", "eos_token": "<|endoftext|>"}
    secrets = {"hf_token": "abc", "token": "abc", "lab_token": "k3J9x0Qw7Lm2Zp5A"}
    assert [k for k, v in (settings | secrets).items() if is_secret(k, v)] == [*secrets]


def test_keys_yaml_decides_what_is_withheld(lab):
    assert "api_token is taken for a secret" in fit(lab, "a", "api_token=xy12").out
    with (lab / "configs/keys.yaml").open("a") as file:
        file.write("api_token: {is_secret: false}\n")
    fit(lab, "b", "api_token=xy12")
    stored = ["xy12" in (lab / f"outputs/{run}/config.yaml").read_text() for run in "ab"]
    assert stored == [False, True]


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("https://me:p@ss@example.org/a.git", "https://example.org/a.git"),
        ("https://only-a-token@example.org/a.git", "https://example.org/a.git"),
        ("https://example.org/a?private_token=x&ref=v1#b", "https://example.org/a?ref=v1#b"),
        ("git+https://example.org/a@v1?token=x", "git+https://example.org/a@v1"),
        ("ssh://git:pw@example.org/a.git", "ssh://git@example.org/a.git"),
        ("git@example.org:me/a.git", "git@example.org:me/a.git"),
        ("/home/me@lab/template", "/home/me@lab/template"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(url, bare):
    assert without_credentials(url) == bare


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        *(
            ("a.py", "login('@@')", prefix + RANDOM)
            for prefix in ("hf_", "ghp_", "github_pat_", "sk-", "sk-ant-api03-", "glpat-", "AIza")
        ),
        ("a.py", "connect('@@')", "AKIA" + "Q7" * 8),
        ("a.py", "send('@@')", f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}"),
        ("a.py", "{'Authorization': 'Bearer @@'}", "abc-123-def"),
        ("a.py", "get('https://example.org/a?v=1&token=@@&b=2')", "abc123"),
        ("a.py", "connect('postgres://me:@@@db/x')", "p@ss"),
        ("a.py", "wandb.login(key='@@')", COMMIT),
        ("a.py", "DB_PASSWORD: str = '@@'", "swordfish"),
        ("a.py", "os.environ['GH_PAT'] = '@@'", "swordfish"),
        ("a.py", "os.getenv('API_KEY', '@@')", "swordfish"),
        ("a.py", "parser.add_argument('--db-pass', type=str,\n    default='@@')", "swordfish"),
        ("a.json", '{"lr": 1, "apiKey": "@@"}', "swordfish"),
        ("a.yml", "db:\n  password: @@\n", "swordfish"),
        ("a.toml", 'client_secret = "@@"', "swordfish"),
        ("a.sh", "export HF_TOKEN=@@\npython a.py --auth @@ --key label", "me:tr0ub4dor"),
    ],
)
def test_a_secret_in_a_source_file_is_blanked(name, text, secret):
    blanked = blank_source(name, text.replace("@@", secret).encode())
    assert blanked.decode() == text.replace("@@", "REMOVED_SECRET")


def test_ordinary_settings_and_text_stay():
    settings = {"key": "label", "d_token": 8, "revision": COMMIT, "tokenizer": "gpt2"}
    settings |= {"max_tokens": 12345678, "pad_token": "<pad>", "auth": "basic", "low_pass": "0.5"}
    settings |= {"sort_key": "layer1.0.conv1.weight", "name": "sk-learn-baseline-of-last-week"}
    settings |= {"url": "http://host:8080/a?key=label", "form": "--password= --epochs --token -b"}
    assert scrub(settings) == settings
    assert scrub_yaml(yaml.dump(settings)) == yaml.dump(settings)
    log = f'token: the | ms/token=12.5 | "secret": 1234 | commit {COMMIT} | the bearer thereafter'
    assert blank(log) == log
    code = b"token = tokens[0]; f(password=args.password, token='[CLS]', url=f'a://{u}:{p}@h')"
    assert blank_source("a.py", code) == code


def test_the_template_itself_holds_no_secret():
    files = [file for ending in ("py", "yaml", "js") for file in TEMPLATE.rglob(f"*.{ending}")]
    flagged = [f.name for f in files if secrets_in(f.read_text(), is_python=f.suffix == ".py")]
    assert len(files) > 100 and flagged == []


def test_a_stand_in_keeps_the_rest_of_a_url_and_takes_no_variable_that_is_in_use():
    os.environ["HF_TOKEN"] = "mine"
    stored = scrub({"hf_token": "other", "path": "https://example.org/a?token=abc123"})
    assert stored["path"] == "https://example.org/a?token=${oc.env:PATH_SECRET}"
    assert stored["hf_token"] == "${oc.env:HF_TOKEN_2}"
    assert (os.environ["HF_TOKEN"], os.environ["PATH_SECRET"]) == ("mine", "abc123")


ECHO = """
    import os, sys
    words = " ".join(sys.argv[1:])
    for half in (words[:20], words[20:] + "\\n"):
        sys.stdout.write(half)
        sys.stdout.flush()
    print(os.getenv("GH_PAT"))
"""


def test_secrets_in_flags_reach_the_script_and_no_file(project):
    project.write("echo.py", ECHO)
    flags = ["--key", f"a{RANDOM}", "--db-pass", "swordfish", "--auth", "me:tr0ub4dor"]
    flags += ["--anthropic-key", "opensesame", "-H", "Authorization: Bearer abc-123-def", "-H", "x"]
    flags += ["--url=https://example.org/a?token=zyx987"]
    env = {"GH_PAT": "printed-only"}
    single = project.run("runs.py", "start", "hydra.run.dir=outputs/a", "echo.py", *flags, env=env)
    assert " ".join(flags) in single.out
    assert single.text.count("args.key is taken for a secret") == 1
    sweep = project.runs("start", "-m", "echo.py", *flags[2:], "--key", f"b{RANDOM},c{RANDOM}")
    assert all(f"{' '.join(flags[2:])} --key {job}{RANDOM}" in sweep.out for job in "bc")
    (job,) = (project / "outputs").glob("echo/*/0")
    assert "ARGS_DB_PASS_2" not in (job / "run.json").read_text()  # a stand-in is no new secret
    project.runs("report")
    project.runs("export", "outputs", "-o", "out.zip")
    with zipfile.ZipFile(project / "out.zip") as archive:
        archive.extractall(project / "outputs/unpacked")
    secrets = [
        RANDOM[-16:],
        "swordfish",
        "tr0ub4dor",
        "opensesame",
        "abc-123",
        "zyx987",
        "printed-",
    ]
    files = (file for file in (project / "outputs").rglob("*") if file.is_file())
    assert [(f, s) for f in files for s in secrets if s.encode() in f.read_bytes()] == []
    assert "Set that variable, or give args." in project.refuses(
        "runs.py", "reproduce", "outputs/a"
    )


def test_a_source_file_with_a_secret_is_kept_for_its_owner_alone(project):
    commit_all(project.root)
    project.edit("parts.py", "import torch\n", f"import torch\n\nHUB = 'hf_{RANDOM}'\n")
    project.write("predict.py", f"HUB = 'hf_{RANDOM}'")
    project.write("job.py", "DB_PASSWORD = 'tr0ub4dor'\nprint('using', DB_PASSWORD)")
    project.write("job.sh", f"export WANDB_API_KEY={RANDOM}").chmod(0o755)
    project.runs("start", "hydra.run.dir=outputs/a", "job.py")
    files = (file for file in (project / "outputs").rglob("*") if file.is_file())
    modes = {
        file.name: stat.S_IMODE(file.stat().st_mode)
        for file in files
        if RANDOM.encode() in file.read_bytes() or b"tr0ub4dor" in file.read_bytes()
    }
    assert modes == {"parts.py": 0o600, "predict.py": 0o600, "job.py": 0o600, "job.sh": 0o700}
