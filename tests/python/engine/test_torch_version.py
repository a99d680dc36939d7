"""The engine loads only under the torch that it was built against."""

import pytest

from rollmesh import InputError, _engine


def test_a_different_torch_version_is_refused_with_the_pip_command():
    _engine.check_torch("2.11.0+cu128", "2.11.0+cpu")
    with pytest.raises(InputError, match=r"pip install torch==2\.11\.0`"):
        _engine.check_torch("2.11.0+cu128", "2.12.0")
