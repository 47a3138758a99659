import shutil
from functools import cache

import pytest
from hypothesis import settings

from support import FACTS, make_model, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TLLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TLLM_MODEL", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama", chat=True) is the folder of a shared model. Do not change it."""

    @cache
    def folder(family="gpt2", **choices):
        return make_model(tmp_path_factory.mktemp("model"), family, **choices)

    return folder


@pytest.fixture
def scratch_model(tiny, tmp_path):
    """A copy of the tiny GPT-2 that a test may damage."""
    return shutil.copytree(tiny(), tmp_path / "scratch")


@pytest.fixture
def facts(tmp_path):
    return write_rows(tmp_path / "facts.jsonl", FACTS)
