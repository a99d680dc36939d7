"""What a user's file can import in the process that runs it."""

import pytest

from pools import call, write
from rollmesh import InputError


@pytest.mark.quick
def test_each_file_imports_the_modules_in_its_own_folder(tmp_path, monkeypatch, open_pool):
    source = (
        "import utils, yaml\n"
        "from . import relative\n"
        "def score():\n"
        "    from package.late import value\n"
        "    return utils.value + yaml.value + relative.value + value"
    )
    for folder, value in ((tmp_path, 100), (tmp_path / "a", 1), (tmp_path / "b", 10)):
        neighbours = ("utils.py", "yaml.py", "relative.py", "package/late.py")
        write(folder, {"reward.py": source, "package/__init__.py": ""})
        write(folder, dict.fromkeys(neighbours, f"value = {value}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    pool = open_pool("reward", *(tmp_path / name / "reward.py:score" for name in "ab"), size=1)
    assert [call(pool, function) for function in (0, 1, 0)] == [4, 40, 4]
    assert pool.source_files == {
        tmp_path / folder / f"{name}.py"
        for folder in "ab"
        for name in ("reward", "utils", "yaml", "relative")
    }


@pytest.mark.parametrize(
    ("name", "value"), [("statistics", "mean([1, 3])"), ("yaml", "safe_load('2')")]
)
def test_a_file_named_like_a_library_imports_that_library(tmp_path, open_pool, name, value):
    write(tmp_path, {f"{name}.py": f"import {name}\ndef score(): return {name}.{value}"})
    assert call(open_pool("reward", tmp_path / f"{name}.py:score")) == 2


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_reward_can_start_a_pool_of_processes(tmp_path, open_pool, method):
    source = (
        "import multiprocessing, utils\n"
        "def double(value): return utils.factor * value\n"
        "def score():\n"
        f"    with multiprocessing.get_context('{method}').Pool(1) as pool:\n"
        "        return sum(pool.map(double, [1, 2]))"
    )
    write(tmp_path, {"my-reward.py": source, "utils.py": "factor = 2"})
    assert call(open_pool("reward", tmp_path / "my-reward.py:score"), timeout=20) == 6


def test_a_class_without_reset_is_refused_at_load(tmp_path, open_pool):
    write(tmp_path, {"game.py": "class Game:\n    def step(self): pass"})
    with pytest.raises(InputError, match="has no `reset` method"):
        open_pool("environment", tmp_path / "game.py:Game").signatures()
