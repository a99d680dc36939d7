"""Secrets are neither stored nor shown, and other arguments are still compared on resuming."""

import json
import sys

import pytest
from typer.testing import CliRunner

import rollmesh
from rollmesh.cli import app
from rollmesh.errors import secrets

SECRET = "Zq7-made-up-9x"
# These fake keys are assembled at run time, so that secret scanners do not flag them.
SHAPED = ["sk-" + "a1B2" * 6, "hf_" + "aB" * 17, "ghp_" + "a1" * 18, "0a1b" * 8]


@pytest.mark.quick
@pytest.mark.parametrize(
    "args",
    [
        *({key: SECRET} for key in ("api_key", "apiKey", "OPENAI_API_KEY", "key", "judge_key")),
        *({key: SECRET} for key in ("token", "hf_token", "password", "client_secret", "auth")),
        {"api_keys": [SECRET]},
        {"judges": [{"headers": {"Authorization": f"Bearer {SECRET}"}}]},
        {"headers": {"X-Api-Key": SECRET}},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
        {"credentials": {"user": "ann", "value": SECRET}},
        {"url": f"https://ann:{SECRET}@judge.test/v1"},
        {"url": f"https://ann:a/b{SECRET}@judge.test/v1"},
        {"url": f"https://judge.test/v1?model=a&key={SECRET}"},
        {"url": f"https://judge.test/v1?access_token={SECRET}&model=a"},
        {"database": f"host=db.test password={SECRET}"},
        *({"judge": value} for value in SHAPED),
    ],
    ids=json.dumps,
)
def test_a_secret_is_found_by_its_key_or_its_shape(args):
    tree = {"environment": {"args": args}}
    stored = secrets.redact(tree)
    known = secrets.KnownSecrets(tree)
    for text in (json.dumps(stored), known.hide(f"ValueError: refused {args!r}")):
        assert not any(secret in text for secret in (SECRET, *SHAPED))
        assert ".test" in text or ".test" not in str(args)
    assert secrets.redact(stored) == stored
    assert list(secrets.find_placeholders(stored))


@pytest.mark.parametrize(
    "words", [["--api-key", SECRET], [f"--token={SECRET}"], ["-e", f"GITHUB_TOKEN={SECRET}"]]
)
def test_a_secret_in_the_command_of_an_mcp_server_is_found(words):
    tree = {"tools": [{"mcp": ["npx", "--port", "80", *words]}]}
    stored = secrets.redact(tree)
    assert SECRET not in json.dumps(stored) + secrets.KnownSecrets(tree).hide(" ".join(words))
    assert stored["tools"][0]["mcp"][:3] == ["npx", "--port", "80"]
    assert list(secrets.find_placeholders(stored)) == ["tools.mcp"]


def test_harmless_arguments_stay():
    args = {
        "max_tokens": 100,
        "max_api_tokens": 100,
        "answer_key": "B2",
        "key": "answer",
        "sort_key": "score_2",
        "eos_token": "</s>",
        "marker_token": "<|end|>",
        "tokenizer": "org/model-7b",
        "api_key_env": "JUDGE_KEY",
        "use_auth": True,
        "pass_threshold": 0.5,
        "keywords": ["a1", "b"],
        "signature": "def f(x):",
        "revision": "0a1b" * 10,
        "url": "https://judge.test:8000/v1?model=a@b",
        "rubric": "Basic arithmetic. Answer: 5",
    }
    tree = {"reward": [{"args": args}], "eos_token": "END1", "data": {"system": "password: x"}}
    assert secrets.redact(tree) == tree


def test_no_secret_is_stored_or_shown_and_a_new_one_resumes(project, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    project.set_reward(
        "def score(prompts, judge, limit):\n"
        "    if prompts[0] == 'a' or not limit:\n"
        "        raise ValueError(f'refused {judge}')\n"
        "    return [0, 1, 2, 3]"
    )

    def arguments(key, limit=1, host="judge.test"):
        judge = {"api_key": key, "url": f"https://ann:{key}!@{host}"}
        return f"reward.args={json.dumps({'judge': judge, 'limit': limit})}"

    settings = [arguments(SECRET), "batch.rows=5", "loggers=[wandb, tensorboard]"]
    monkeypatch.setattr(sys, "argv", ["rollmesh", "train", *settings])
    path = project.train(*settings).path
    again = ["batch.rows=5", "steps=2", f"output={path}"]
    shown = [
        project.refusal(arguments(SECRET, limit=0)),
        project.refusal(*again, arguments(SECRET, host="other.test")),
        project.refusal(arguments(SECRET)[:-1]),
        capfd.readouterr().err,
    ]
    assert "refused" in shown[0]
    assert "`reward.args.judge.url` was" in shown[1]
    assert "refused" in shown[3]
    assert SECRET not in "".join(shown)
    assert not list(path.glob("wandb/*/files/media")), "samples are uploaded only on request"
    stored = [each for each in path.rglob("*") if each.is_file()]
    assert [each for each in stored if SECRET.encode() in each.read_bytes()] == []

    with pytest.raises(rollmesh.InputError, match=r"reward\.args\.judge\.api_key"):
        rollmesh.train(path / "recipe.yaml")
    assert (
        rollmesh.train(project.recipe, ["device=cpu", *again, arguments("made-up-key-2")])["steps"]
        == 2
    )


@pytest.mark.parametrize("error", [KeyError, OSError])
@pytest.mark.parametrize(
    ("command", "body"),
    [
        ("train", "rollmesh.Trainer.train"),
        ("eval", "rollmesh.Trainer.evaluate"),
        ("data", "rollmesh.trainer.preview.preview_data"),
        ("plan", "rollmesh.trainer.dry_run.run_plan"),
    ],
)
def test_a_command_hides_a_secret_that_an_unexpected_error_quotes(
    project, monkeypatch, command, body, error
):
    def fail(*_):
        raise error(f"cannot use {SECRET}")

    monkeypatch.setattr(body, fail)
    result = CliRunner().invoke(
        app, [command, str(project.recipe), f"reward.args.api_key={SECRET}"]
    )
    assert result.exit_code == 1
    assert "cannot use <hidden>" in result.output
    assert SECRET not in result.output
