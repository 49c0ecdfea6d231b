import pytest


@pytest.fixture(autouse=True)
def _away_from_the_bundled_cases(own_catalog):
    pass
