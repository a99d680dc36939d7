"""Control characters in data and exceptions never reach the terminal."""

import pytest

from rollmesh import InputError
from rollmesh.errors import exit_on_errors
from rollmesh.system.progress import Progress


def test_control_characters_are_shown_as_text(capsys):
    hostile = "[bold]\x1b]0;title\x07\x9b2J\r\u202e\ud83d é"
    shown = r"[bold]\x1b]0;title\x07\x9b2J\r\u202e\ud83d é"
    Progress().say(hostile)
    Progress().warn(hostile)
    for kind in (InputError, OSError, KeyError, ValueError):
        with pytest.raises(SystemExit), exit_on_errors():
            raise kind(hostile)
    printed = capsys.readouterr().err
    assert printed.count(shown) == 6
    assert printed.replace("\n", "").isprintable()
    assert str(InputError(hostile)) == shown


def test_escapes_in_a_column_or_an_exception_never_reach_the_terminal(project, capfd):
    project.set_reward("def score(completions):\n    raise ValueError('\\x1b[31mred')")
    assert "\\x1b[31mred" in project.refusal("steps=20") + (printed := capfd.readouterr().err)
    assert "\x1b[31mred" not in printed
    project.set_rows([{"\x1b[2Jname": "a"}])
    assert "\\x1b[2Jname" in project.refusal()
