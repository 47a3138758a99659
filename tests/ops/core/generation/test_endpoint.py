import subprocess
import sys
from contextlib import contextmanager

import pytest

from mock_server import LlamaCpp, Ollama, OpenAI, Vllm, mock_server, refusal
from tllm.ops.core.errors import RunError, TllmError
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.endpoint import Endpoint
from tllm.ops.core.generation.replies import ContextOverflow, Flaw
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
            client._connection._closed.wait = lambda seconds: waits.append(seconds) or closed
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
    ("fault", "tries"), [((503, "gone"), 3), ((404, "no"), 1), ((500, "context length"), 1)]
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


def parrot(words):
    """It narrowly prefers to repeat itself, so any penalty shows."""
    return {"again": 10, "other": 9.8}


@contextmanager
def served(like, chat=True, fault=lambda _: None, **settings):
    with (
        mock_server(like=like, fault=fault) as server,
        Endpoint(EndpointSettings(url=server.url, **settings), None, chat=chat) as client,
    ):
        yield client, server.bodies


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Ollama])
def test_a_servers_sampling_defaults_give_way_to_ours(kind, chat):
    like = kind(parrot, {kind.penalty_name: 1.1, "top_k": 1})
    with served(like, chat) as (client, _):
        [[greedy]] = client.sample(["again"], 1, Sampling(3), 0)
        [[penalised]] = client.sample(["again"], 1, Sampling(1, repetition_penalty=1.1), 0)
        [drawn] = client.sample(["again"], 8, Sampling(3, 1.0), 0)
    assert (greedy.text, greedy.prompt_tokens) == (" again" * 3, 3 if chat else 1)
    assert (penalised.text, len(drawn), client.flaws) == (" other", 8, [])
    assert len({reply.text for reply in drawn}) > 2


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Ollama])
def test_a_full_context_is_an_error_on_every_server(kind):
    with served(kind(parrot, context=20)) as (client, _):
        assert client.sample(["a " * 8], 1, Sampling(10), 0)[0][0].tokens == 10
        for words in (14, 30):
            with pytest.raises(ContextOverflow):
                client.sample(["a " * words], 1, Sampling(10), 0)


def test_a_reasoning_model_gets_only_the_fields_that_it_takes():
    with served(OpenAI(parrot, reasons=True)) as (client, bodies):
        client.sample(["a"], 2, Sampling(5, 0.6, 0.9, repetition_penalty=1.1), 0)
        assert client.flaws == [Flaw.TEMPERATURE, Flaw.TOP_P, Flaw.PENALTY]
        bodies.clear()
        assert [r.tokens for r in client.sample(["b"], 2, Sampling(5, 0.6), 0)[0]] == [5, 5]
        assert [sorted(body.keys() - {"path", "key"}) for body in bodies] == [
            ["max_completion_tokens", "messages", "model", "n", "seed"]
        ]
        [[spent]] = client.sample(["c"], 1, Sampling(2), 0)
        assert (spent.text, spent.tokens, spent.truncated) == ("", 2, True)
        assert Flaw.ONLY_REASONING in client.flaws
    with (
        served(OpenAI(parrot, reasons=True), chat=False) as (client, _),
        pytest.raises(RunError, match="only chat"),
    ):
        client.sample(["a"], 1, Sampling(5), 0)


def test_a_refusal_that_names_nothing_is_remembered_only_if_leaving_fields_out_helps():
    def strict(body, *_):
        return "mirostat" in body and refusal("Bad request.")

    with served(Vllm(parrot, objection=strict)) as (client, _):
        assert len(client.sample(["a"], 2, Sampling(3), 0)[0]) == 2
    like = Vllm(parrot, {"repetition_penalty": 1.1})
    with served(like, fault=lambda prompt: prompt == "bad" and refusal("No.")) as (client, _):
        with pytest.raises(RunError, match="answered 400"):
            client.sample(["bad"], 1, Sampling(1), 0)
        assert client.sample(["again"], 1, Sampling(1), 0)[0][0].text == " again"


def test_a_field_of_the_users_is_never_left_out():
    with (
        served(OpenAI(parrot), extra_body={"top_k": 5}) as (client, _),
        pytest.raises(RunError, match="top_k"),
    ):
        client.sample(["a"], 1, Sampling(3), 0)


PARTS = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "so"}]


@pytest.mark.parametrize(
    ("message", "reason", "tokens", "text", "flaws"),
    [
        ({"content": None, "reasoning": "hm"}, "length", 9, "", [Flaw.ONLY_REASONING]),
        ({"content": "so", "reasoning_content": "hm"}, "stop", 5, "so", []),
        ({"content": PARTS}, "stop", 5, "so", []),
        ({"content": None, "refusal": "no"}, "stop", 5, "", [Flaw.WITHHELD]),
        ({"content": "so"}, "content_filter", 5, "", [Flaw.WITHHELD]),
        ({"content": "so"}, "abort", 5, "", [Flaw.WITHHELD]),
        ({"content": "so"}, "length", 3, "so", [Flaw.CUT_EARLY]),
        ({"content": "so"}, "stop", 50, "so", [Flaw.TOO_LONG]),
        ({"content": "so"}, "stop", None, "so", [Flaw.UNCOUNTED]),
    ],
)
def test_replies_that_are_not_plain_text(message, reason, tokens, text, flaws):
    choice = {"message": message, "finish_reason": reason}
    content = {"choices": [choice], "usage": {"completion_tokens": tokens}}
    with served(None, fault=lambda _: (200, content)) as (client, _):
        assert (client.sample(["a"], 1, Sampling(9), 0)[0][0].text, client.flaws) == (text, flaws)


def test_samples_that_never_differ_are_noticed():
    with served(Ollama(parrot, forced={"seed": 1})) as (client, _):
        client.sample(["a"], 4, Sampling(5, 1.0), 0)
    assert client.flaws == [Flaw.ALIKE]


def test_ollamas_api_gets_the_extra_fields_and_is_not_used_on_a_look_alike():
    extra = {"top_k": 5, "options": {"num_ctx": 99}, "reasoning_effort": "none", "stop": "x"}
    with served(Ollama(parrot), extra_body=extra) as (client, bodies):
        client.sample(["a"], 1, Sampling(1), 0)
    assert bodies[-1]["options"].items() >= {"top_k": 5, "num_ctx": 99}.items()
    assert (bodies[-1]["think"], bodies[-1]["options"]["stop"]) == (False, ["x"])
    with served(Vllm(parrot, native=True)) as (client, bodies):
        client.sample(["a"], 1, Sampling(1), 0)
    assert bodies[-1]["path"] == "/v1/chat/completions"
