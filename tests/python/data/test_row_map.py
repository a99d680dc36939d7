"""`data.map`, the user's function over rows."""

import contextlib
import sys

import pytest

from loaded_rows import load
from pools import call
from rollmesh import InputError
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.preview import preview_data
from rollmesh.user_code import user_files
from rollmesh.user_code.inline_pool import InlinePool

CODE = """
def adapt(row):
    from adapting_words import ASK
    print("noise")
    return {"prompt": ASK + row["Frage"], "answer": row["Zahl"] + 1} if row["Zahl"] else None
"""


def test_a_file_maps_a_table_with_unknown_columns(project, write, capsys):
    write("rows.csv", "Frage;Zahl\nwho;1\nwhy;0\nproblem;2\n")
    write("held.csv", "Frage;Zahl\nwhen;1\n")
    write("code/adapt.py", CODE)
    write("code/adapting_words.py", "ASK = 'say '")
    project.recipe.write_text(
        "{model: model, reward: reward.py:score, sampling: {max_new_tokens: 4}, "
        "data: {train: rows.csv, eval: held.csv, map: 'code/adapt.py:adapt'}}"
    )
    path = list(sys.path)
    shown = preview_data(load_recipe(project.recipe, []), 9)
    assert all(f"say {word}⟦⟧" in shown for word in ("who", "problem", "when"))
    assert "rows.csv: 2 rows\n  `data.map` dropped 1 more" in shown
    assert not capsys.readouterr().out
    assert sys.path == path


def test_a_map_and_a_reward_in_this_process_keep_their_own_modules(chat_model, write):
    reward = write("a/score.py", "def f():\n    from . import points\n    return points.value")
    write("a/points.py", "value = 1")
    with contextlib.closing(InlinePool("reward", [f"{reward}:f"])) as pool:
        for folder in "bc":
            write(f"{folder}/words.py", f"word = '{folder}'")
            path = write(f"{folder}/adapt.py", "import words\nf = lambda _: {'text': words.word}")
            mapped = load(chat_model, [{"text": "Oak"}], map=f"{path}:f")
            assert mapped.fingerprint == load(chat_model, [{"text": folder}]).fingerprint
        assert call(pool) == 1
        assert f"{user_files.__name__}.score" in sys.modules  # pickle looks its functions up there
        write("c/points.py", "value = 2")
        with pytest.raises(InputError, match=r"same process as .*a/points\.py"):
            load(chat_model, [{"text": "Oak"}], map=f"{path}:f")


def test_an_edit_of_the_function_changes_the_digests(chat_model, write):
    def load_with(change):
        path = write("edited.py", f"def f(row): return {change}")
        return load(chat_model, [{"text": "Oak"}], map=f"{path}:f")

    plain, noted, changed = map(load_with, ("{}", "{'note': 1}", "{'text': 'a tree'}"))
    assert plain.content_digest == load(chat_model, [{"text": "Oak"}]).content_digest
    assert plain.content_digest != noted.content_digest
    assert plain.fingerprint == noted.fingerprint != changed.fingerprint


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda row: row["gone"],
            r"(?s)index 0: `data.map` fails.*test_row_map.py.*KeyError: 'gone'",
        ),
        (lambda row: row["text"], "index 0: `data.map` returns a str"),
        (lambda _: {"x": object()}, "index 0: `data.map` returns a row that has a value of type"),
        (lambda _: None, "returns None for every row of train_data"),
        ("missing.py:f", "`data.map` names .*missing.py, but there is no such file"),
    ],
)
def test_a_faulty_function_is_reported(chat_model, function, message):
    with pytest.raises(InputError, match=message):
        load(chat_model, [{"text": "Oak"}], map=function)
