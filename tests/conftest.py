import os

import pytest
from hypothesis import settings

from tests.support import SHARED

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """No test touches the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPSEG_CACHE", str(directory))
        for name in ("POPSEG_FEATURE_CACHE", "POPSEG_FEATURE_CACHE_GB"):
            patch.delenv(name, raising=False)
        yield directory


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        if os.environ.get("POPSEG_REQUIRE_SHARED"):
            pytest.fail(f"{SHARED} is required but absent")
        pytest.skip(f"needs real data and oracles in {SHARED}")
    return SHARED
