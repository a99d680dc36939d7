"""The fixtures of the tests that read data."""

import json

import pytest

import chats


@pytest.fixture
def write(tmp_path):
    def write_file(name, content=None):
        """Writes a file. By default it has one row, whose prompt is the file's name."""
        if content is None:
            content = f"prompt\n{name}\n" if name.endswith(".csv") else json.dumps({"prompt": name})
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a model without weights, whose tokenizer adds a BOS and has Qwen's template."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = chats.make_tokenizer("byte-level", chats.FAMILIES["qwen2.5"].template)
    chats.save_model(folder, tokenizer, with_weights=False)
    return folder
