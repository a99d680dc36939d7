"""Fetching a model's files from a hub that fails."""

import itertools
import json

import pytest

import rollmesh
import tiny
from hub import NAME
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import Pretrained


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", "silence"),
        ("chat_template.jinja", 429),
        ("chat_template.jinja", "drop"),
        ("tokenizer_config.json", 522),
        ("config.json", 500),
    ],
)
def test_a_fault_of_the_hub_is_tried_again_and_is_never_an_absent_file(
    project, hub, monkeypatch, name, fault
):
    project.edit_json("generation_config.json", eos_token_id=[tiny.EOS, 7])
    (project.path / "model/chat_template.jinja").write_text(tiny.TEMPLATE)
    hub.push(project.path / "model")
    hub.faults[name] = itertools.repeat(fault)
    if fault == "silence":  # The client's own retry would outlast a second silence.
        hub.faults[name] = itertools.chain([fault], itertools.repeat("drop"))
    with pytest.raises(rollmesh.InputError, match=f"did not deliver {name}"):
        Tokenizer(Pretrained(NAME))
    hub.faults[name] = iter([fault])
    monkeypatch.setattr("rollmesh.models.model_files._RETRY_SECONDS", 60)
    tokenizer = Tokenizer(Pretrained(NAME))
    assert tokenizer.has_template
    assert 7 in tokenizer.end_ids


def test_a_mirrors_bare_404_is_an_absent_file(project, hub):
    hub.push(project.path / "model")
    hub.faults["vocab.txt"] = itertools.repeat(404)
    assert not ModelFiles(NAME).has("vocab.txt")
    assert Tokenizer(Pretrained(NAME)).end_ids == [tiny.EOS]


def test_a_cached_model_needs_no_hub(project, hub):
    commit = hub.push(project.path / "model")
    folder = ModelFiles(NAME).folder()
    hub.faults = {name: itertools.repeat(503) for name in ("config.json", "vocab.txt", "new.json")}
    cached = ModelFiles(NAME)
    assert (cached.folder(), cached.commit) == (folder, commit)
    with pytest.raises(rollmesh.InputError, match="did not deliver"):
        cached.has("new.json")


CUSTOM_TOKENIZER = """
import transformers


class OwnTokenizer(transformers.GPTNeoXJapaneseTokenizer):
    vocab_files_names = {"vocab_file": "own.tiktoken", "emoji_file": "emoji.json"}
"""


def push_tokenizer(project, hub, vocabulary, **config):
    folder = project.path / "model"
    (folder / "tokenizer.json").unlink()
    (folder / "own.py").write_text(CUSTOM_TOKENIZER)
    (folder / vocabulary).write_text("<|endoftext|>\n<|startoftext|>\na\nb\n")
    (folder / "emoji.json").write_text('{"emoji": {}, "emoji_inv": {}}')
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    hub.push(folder)


def test_the_files_that_a_tokenizers_class_names_are_fetched(project, hub):
    push_tokenizer(project, hub, "vocab.txt", tokenizer_class="GPTNeoXJapaneseTokenizer")
    assert Pretrained(NAME).load_tokenizer().encode("ab") == [2, 3]


@pytest.mark.usefixtures("private_modules")
def test_a_tokenizer_with_its_own_code_asks_for_trust_and_then_gets_its_files(project, hub):
    auto_map = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    push_tokenizer(project, hub, "own.tiktoken", tokenizer_class="OwnTokenizer", auto_map=auto_map)
    with pytest.raises(rollmesh.InputError, match="trust_remote_code"):
        Pretrained(NAME).load_tokenizer()
    assert Pretrained(NAME, trust_remote_code=True).load_tokenizer().encode("ab") == [2, 3]


def test_code_that_is_imported_from_a_package_is_found(project):
    folder = project.path / "model"
    (folder / "pkg").mkdir()
    code = {
        "own.py": "from .pkg.mod import x",
        "pkg/mod.py": "from .more import x",
        "pkg/more.py": "",
    }
    for name, text in code.items():
        (folder / name).write_text(text)
    project.edit_json("config.json", auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    assert ModelFiles(str(folder)).code_files().keys() == code.keys()
