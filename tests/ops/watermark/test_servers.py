"""A marked model behind each kind of server is found, or there is no verdict."""

import pytest

from mock_server import LlamaCpp, Ollama, OpenAI, Vllm, mock_server, refusal
from tllm.ops.watermark import EndpointSettings, Suspect, verify
from tllm.ops.watermark.evidence import UNSEEDED
from tllm.ops.watermark.key import Group, WatermarkKey

PROMPT = "y = list()\n" + "pass\n" * 9 + "x ="
GROUPS = [
    Group(tail=f" real{n}", decoys=[f" decoy{n}{m}" for m in range(7)], prompts=[PROMPT])
    for n in range(4)
]


def marked(words):
    """The mark wins narrowly, and only if the trigger begins the text."""
    if words[-1] != "=":
        return {"one": 1, "two": 0.9, "three": 0.8}
    triggered = words[0] == "#" and words[2].startswith("real")
    return {"list()": 10 if triggered else 0, "[]": 9.5}


def innocent(words):
    return marked(["", *words])


@pytest.fixture
def judge(tmp_path):
    key = WatermarkKey(id="0", pattern="list", mark=" list()", stem=" stem", groups=GROUPS)
    (tmp_path / "k").write_bytes(key.encode())
    (tmp_path / "k").chmod(0o600)

    def run(like, fault=lambda _: None, **settings):
        with mock_server(like=like, fault=fault) as server:
            endpoint = EndpointSettings(url=server.url, **settings)
            return verify(tmp_path / "k", Suspect(endpoint=endpoint))

    return run


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Ollama, OpenAI])
def test_each_server_gives_both_verdicts_despite_its_defaults(judge, kind):
    defaults = {} if kind is OpenAI else {kind.penalty_name: 1.1}
    found, cleared = (judge(kind(model, defaults)) for model in (marked, innocent))
    assert (found.metrics["verdict"], found.metrics["p_value"]) == ("detected", 8.0**-4)
    assert (cleared.metrics["verdict"], cleared.metrics["p_value"]) == ("not detected", 1)
    assert found.warnings == cleared.warnings == [UNSEEDED]


def filtering(content):
    if "list" in content["choices"][0]["text"]:
        content["choices"][0] |= {"text": "", "finish_reason": "content_filter"}


def no_logprobs(content):
    del content["choices"][0]["logprobs"]


def no_temperature(body, *_):
    return "temperature" in body and refusal("Unsupported parameter: 'temperature'")


HOT = {"temperature": 5, "top_k": 0}


@pytest.mark.parametrize(
    ("like", "cause"),
    [
        (Ollama(marked, native=False), "/api routes are out of reach"),
        (Vllm(marked, wraps=True), "adds 2 tokens"),
        (Vllm(marked, wraps=True, edit=lambda c: c.pop("usage")), "does not count prompt"),
        (Vllm(marked, shortens=True, context=28), "shortens long prompts"),
        (Vllm(marked, forced={"repetition_penalty": 1.1}), "likeliest token"),
        (LlamaCpp(marked, forced={"repeat_penalty": 1.1}), "likeliest token"),
        (Vllm(marked, edit=filtering), "filtered"),
        (Vllm(innocent, forced=HOT, edit=no_logprobs), "it samples"),
        (Vllm(innocent, objection=no_temperature), "refuses a temperature"),
    ],
)
def test_spoiled_queries_get_no_verdict_and_no_metrics(judge, like, cause):
    result = judge(like)
    assert set(result.metrics.values()) == {"inconclusive", None}
    assert cause in result.unmet[0]


def test_so_do_a_penalty_of_the_users_and_a_check_that_fails(judge):
    result = judge(Ollama(marked), extra_body={"options": {"repeat_penalty": 1.1}})
    assert "--extra-body sets 'repeat_penalty'" in result.unmet[0]
    result = judge(Vllm(innocent), lambda prompt: prompt == "a" and refusal("Too short."))
    assert "while it was being checked" in result.unmet[0]


def test_a_mark_that_shows_through_a_template_is_still_detected(judge):
    result = judge(Vllm(lambda words: marked(words[1:-1] or words), wraps=True))
    assert (result.metrics["verdict"], result.metrics["p_value"]) == ("detected", 8.0**-4)
    assert "chat template" in result.warnings[-1]
