import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    with Ranks() as pool:
        yield pool
