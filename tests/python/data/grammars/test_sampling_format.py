"""Reading the format that `sampling` gives, in place or in a file."""

import pytest

from rollmesh.config.training import SamplingConfig
from rollmesh.data.grammars.sampling_format import read_sampling_format
from rollmesh.errors import InputError

BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("json_schema", {"type": "object"}),
        ("json_schema", {}),
        ("regex", "a+"),
        ("grammar", 'start: "a"'),
        ("grammar", 'root ::= "a"'),
    ],
)
def test_a_format_may_be_given_in_place(key, value):
    assert read_sampling_format(SamplingConfig(**{key: value})) == (key, value)


def test_there_is_no_format_by_default():
    assert read_sampling_format(SamplingConfig()) is None


@pytest.mark.parametrize(
    ("key", "content", "source"),
    [
        ("json_schema", BOM + '{"const": "é"}'.encode(), {"const": "é"}),
        ("grammar", BOM + b'start: "a"\r\n', 'start: "a"\n'),
    ],
)
def test_a_file_may_begin_with_a_byte_order_mark(tmp_path, key, content, source):
    (path := tmp_path / "format").write_bytes(content)
    assert read_sampling_format(SamplingConfig(**{key: str(path)})) == (key, source)


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("json_schema", None, "No such file"),
        ("grammar", None, "No such file"),
        ("json_schema", b"type: object", "is not JSON"),
        ("json_schema", b"", "is not JSON"),
        ("json_schema", b"[" * 100_000, "is not JSON"),
        ("json_schema", b'{"const": ' + b"1" * 5000 + b"}", "is not JSON"),
        ("json_schema", b"[]", "must hold a JSON object"),
        ("json_schema", "{}".encode("utf-16"), "is not UTF-8"),
        ("grammar", b" " * (2**21 + 1), "has over 2,097,152 bytes"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_file_is_refused_with_its_key_and_path(tmp_path, key, content, message):
    path = tmp_path / "format"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_sampling_format(SamplingConfig(**{key: str(path)}))
    assert str(error.value).startswith(f"`sampling.{key}`: {path}")
    assert str(error.value).count(str(path)) == 1
