"""The page of recipe keys is generated from their declarations."""

import pytest

from locations import REPOSITORY
from rollmesh.recipe_reference import reference_page


@pytest.mark.quick
def test_the_reference_page_is_up_to_date():
    page = REPOSITORY / "docs/reference/keys.md"
    assert page.read_text().strip() == reference_page()
