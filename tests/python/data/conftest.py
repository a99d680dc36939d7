"""The fixtures of the tests that read data files."""

import json

import pytest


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
