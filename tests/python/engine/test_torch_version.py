"""The engine loads only under the torch that it was built against."""

import pytest

from rollmesh import InputError, _engine


def test_another_torch_is_answered_with_the_command_that_mends_it():
    _engine.check_torch("2.11.0+cu128", "2.11.0+cpu")
    with pytest.raises(InputError, match=r"pip install torch==2\.11\.0`"):
        _engine.check_torch("2.11.0+cu128", "2.12.0")
