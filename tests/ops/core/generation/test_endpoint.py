import subprocess
import sys

import pytest

from mock_server import mock_server
from tllm.ops.core.errors import RunError, TllmError
from tllm.ops.core.generation.endpoint import Endpoint, EndpointSettings
from tllm.ops.core.options import Sampling


@pytest.fixture
def waits():
    return []


@pytest.fixture
def ask(waits):
    """Answers with each fault in turn, and notes the waits in place of sleeping."""

    def run(faults, closed=False, **settings):
        with (
            mock_server(lambda *_: "fine", fault=lambda _: faults and faults.pop(0)) as server,
            Endpoint(EndpointSettings(url=server.url, **settings), "tiny") as client,
        ):
            client._closed.wait = lambda seconds: waits.append(seconds) or closed
            return client.sample(["a"], 1, Sampling(9), 0)[0][0].text

    return run


def test_waits_double_with_jitter_up_to_a_minute(ask, waits):
    assert ask([(503, "loading")] * 9, retries=9) == "fine"
    assert all(1 < wait / (0.5 * 2**n) <= 1.5 for n, wait in enumerate(waits[:7]))
    assert waits[7:] == [60, 60]


def test_retry_after_is_followed_up_to_a_minute(ask, waits):
    assert ask([(429, "", [("Retry-After", s)]) for s in ("7", "0", "999")]) == "fine"
    assert waits == [7, 0, 60]


@pytest.mark.parametrize(
    ("fault", "tries"), [((503, "gone"), 3), ((400, "no"), 1), ((500, "context length"), 1)]
)
def test_only_a_passing_fault_is_tried_again(ask, fault, tries):
    with pytest.raises(TllmError, match=f"answered {fault[0]}"):
        ask(faults := [fault] * 5, retries=2)
    assert len(faults) == 5 - tries


def test_closing_ends_the_wait_and_sends_no_more(ask):
    with pytest.raises(RunError, match="closed"):
        ask(faults := [(503, "loading")] * 2, closed=True)
    assert len(faults) == 1


def test_the_settings_need_no_client_library():
    code = "import sys, tllm.ops.core.generation.endpoint; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"httpx2", "tenacity"} & set(loaded)
