"""Secrets stay out of a run's folder."""

import pytest
import yaml

from helpers import assert_same_run, fit
from utils.records.redact import is_secret, without_credentials

NOISY = "experiment=noisy"


def declare(project, text):
    project.edit("configs/train.yaml", "drop_last: false", f"{text}\ndrop_last: false")


def before_training(project, code):
    project.patch("    data = load_data(", f"    {code}\n    data = load_data(")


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
