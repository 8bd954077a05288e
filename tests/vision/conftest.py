from functools import cache

import pytest

from tests.support.pictures import write_vision


@pytest.fixture(scope="package")
def seeded(tmp_path_factory):
    """The folder of a family's small checkpoint."""
    return cache(lambda family: write_vision(tmp_path_factory.mktemp(family), family))
