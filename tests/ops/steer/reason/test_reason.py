import math
import socket
from fractions import Fraction
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mock_server import OpenAI, mock_server
from support import tllm, write_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation import connection
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.endpoint import Endpoint
from tllm.ops.core.generation.replies import ContextOverflow, Reply
from tllm.ops.core.options import Sampling
from tllm.ops.steer.reason.answers import entropy, extract, majority, normalise
from tllm.ops.steer.reason.search import ReasoningSearch, agrees
from tllm.ops.steer.reason.settings import ReasonSettings

SMALL = ["--rounds", 1, "--candidates", 2, "--lookahead", 2, "--samples", 3]
SMALL += ["--max-new-tokens", 8, "--summary-tokens", 8]
QUESTIONS = [{"id": i, "question": f"What is {i} + 0?", "answer": str(i)} for i in range(3)]


def boxed(answer):
    return f"So \\boxed{{{answer}}}."


class Scripted:
    """`script(prompt)` gives the answers to cycle through."""

    def __init__(self, script, tokens=lambda seed, limit: 3):
        self.script, self.tokens, self.prompts = script, tokens, []

    def sample(self, prompts, n, sampling, seed):
        scripts = [["gist"] if "Summary:" in p else self.script(p) for p in prompts]
        self.prompts += prompts
        tokens = self.tokens(seed, sampling.max_new_tokens)
        return [
            [Reply(boxed(a) if a else "", tokens) for a, _ in zip(cycle(script), range(n))]
            for script in scripts
        ]


def search(backend, seed=0, **settings):
    return ReasoningSearch("Q?", backend, ReasonSettings(**settings), agrees, seed).run()


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"\boxed{3} or rather \boxed{0}", "0"),
        (r"\boxed{\frac{2000}{2}}", "1000"),
        (r"\boxed{\$1{,}000.00}", "1000"),
        (r"\boxed{-\dfrac12}", "-0.5"),
        (r"\boxed{2/6}", "1/3"),
        (r"\boxed{x = 18 \text{ dollars}}", "18"),
        (r"\boxed{\frac{\sqrt{2}}{ 2 }}", r"\frac{\sqrt{2}}{2}"),
        (r"\boxed{\text{(B)}}", "b"),
        (r"\boxed{2 million}", "2 million"),
        (r"\boxed{2x}", "2x"),
        (r"\boxed{1,2}", "1,2"),
        ("7 - 2\nA: 5", "5"),
        ("#### 1,234", "1234"),
        ("The answer is **12 jars**. Hope that helps.", "12"),
        ("**Final Answer:** 40%", "40"),
        (r"\boxed{4} but \boxed{\frac{1}{", None),
        (r"\boxed{}", None),
        (r"\boxed{1/0}", None),
        ("It is 3 or 4", None),
        ("The answer is:", None),
        ("The answer is:\n\n7\nDone", "7"),
        ("Answer: 160 Answer: Mara has $38 left.", "38"),
        ("Final Answer: 9 pens - 2 pens = 7 pens", "7"),
        ("Final Answer: The product of 68 and 5 is 340.", "340"),
        ("Answer: 68 is 2 million", "68 is 2 million"),
        ("Answer: New York", "new york"),
    ],
)
def test_final_answers(solution, answer):
    assert extract(solution) == answer


@given(st.fractions(-(10**7), 10**7, max_denominator=999), st.text(max_size=30))
def test_a_number_keeps_its_value_and_any_text_is_safe(number, text):
    spelt = normalise(f"\\frac{{{number.numerator}}}{{{number.denominator}}}")
    assert Fraction(spelt) == number
    assert normalise(spelt) == spelt
    assert extract(f"{text}\\boxed{{7}}") == "7"
    assert normalise(text) != ""


def test_entropy_and_votes():
    assert entropy([*"aabb"]) == 1
    assert entropy([*"aab", None]) == pytest.approx(1.4183, abs=1e-4)
    assert entropy([None] * 4) == 10
    assert [majority(x) for x in ([None, None, "0"], [*"baab"], [None])] == ["0", "b", None]


@given(st.lists(st.sampled_from("abcd"), min_size=1))
def test_entropy_of_valid_answers_is_shannons(answers):
    counts = [answers.count(letter) for letter in "abcd"]
    assert entropy(answers) == pytest.approx(stats.entropy(counts, base=2))


def test_the_lowest_entropy_wins_whatever_its_reward_and_trials_do_not_leak():
    def script(prompt):
        return ["9"] if "Answer: 2" in prompt else ["1", "1", "2", "3"]

    backend = Scripted(script)
    found = search(backend, rounds=1, candidates=4, lookahead=4)
    assert [(idea.answer, idea.reward) for idea in found.history] == [("2", 0)]
    assert [idea["entropy"] for idea in found.rounds[0]["ideas"]] == [1.5, 1.5, 0, 1.5]
    assert found.answer == "9"
    assert backend.prompts[-1].count("Answer:") == 1
    assert "Bad ideas (reward 0):\n- So \\boxed{gist}. Answer: 2" in backend.prompts[-1]
    explained = ["reward 0 that it was judged wrong" in backend.prompts[at] for at in (0, -1)]
    assert explained == [False, True]
    search(backend, rounds=2, candidates=4, lookahead=4)
    assert backend.prompts[-1].index("Bad ideas") < backend.prompts[-1].index("Good ideas")
    picks = {search(backend, s, method="random", rounds=1).history[0].answer for s in range(20)}
    assert picks == {"1", "2", "3"}


@given(st.integers(0, 3), st.integers(2, 4), st.integers(2, 4))
def test_generations_follow_the_cost_formula(rounds, k, m):
    settings = {"rounds": rounds, "candidates": k, "lookahead": m}
    found = search(Scripted(lambda _: ["1", "2"]), **settings)
    assert (
        found.generations == rounds * (2 * k + k * m) + 16 == ReasonSettings(**settings).cost()[0]
    )
    assert ReasonSettings().cost()[0] == 1456


def test_no_rounds_is_a_plain_vote_and_few_candidates_skip_steps():
    backend = Scripted(lambda _: ["1", "2", "2"])
    assert search(backend, rounds=0) == search(backend, method="vote")
    assert search(backend, method="single").answers == ["1"]
    lone = search(Scripted(lambda _: ["4", None]), rounds=1, candidates=2)
    assert (lone.generations, len(lone.history)) == (2 + 1 + 16, 1)
    none = search(Scripted(lambda _: [None]), rounds=2, candidates=2)
    assert (none.generations, none.history, none.answer) == (4 + 16, [], None)


@given(st.integers(10, 900), st.sampled_from(["me-icpo", "random", "vote"]))
def test_a_budget_is_never_passed_and_always_leaves_an_answer(budget, method):
    backend = Scripted(lambda _: ["1", "2"], lambda seed, limit: 1 + seed % limit)
    sizes = {"candidates": 3, "lookahead": 3, "samples": 4, "summary_tokens": 5}
    found = search(backend, method=method, token_budget=budget, max_new_tokens=10, **sizes)
    assert (budget - 10 if method == "vote" else 0) < found.tokens <= budget
    assert found.answer is not None


def test_old_ideas_make_room():
    def script(prompt):
        if prompt.count("Answer:") > 2:
            raise ContextOverflow("full")
        return ["1"]

    found = search(Scripted(script), rounds=4, candidates=2, lookahead=2)
    assert (len(found.rounds), len(found.history), found.evicted) == (4, 2, 2)


def serving(*choices, **named):
    def answer(prompt, seed):
        return boxed(prompt.partition("What is ")[2][:1] or seed)

    return mock_server(answer, *choices, **named)


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_WAIT", 0.001)
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path / "cache"))
    questions = write_rows(tmp_path / "q.jsonl", QUESTIONS)

    def run(url, *flags):
        return tllm("steer", "reason", "--questions", questions, "--endpoint", url, *SMALL, *flags)

    return run


@pytest.mark.parametrize(
    ("mode", "requests"), [("honour", 4), ("ignore", 16), ("refuse", 18), ("undercount", 10)]
)
def test_n_is_filled_up_with_distinct_seeds_within_the_concurrency(mode, requests):
    with (
        serving(mode, delay=0.02) as server,
        Endpoint(EndpointSettings(url=server.url, concurrency=3), None) as client,
    ):
        found = [r for seed in (0, 99) for r in client.sample(["a", "b"], 4, Sampling(9), seed)]
    assert [[reply.tokens for reply in replies] for replies in found] == [[5] * 4] * 4
    assert (len(server.bodies), server.bodies[0]["model"]) == (requests, "tiny")
    assert 2 <= server.most_open <= 3
    if mode in {"ignore", "refuse"}:
        assert len({reply.text for replies in found for reply in replies}) == 16


def test_rows_stream_in_order_and_the_key_goes_only_to_the_server(ask, monkeypatch):
    monkeypatch.setenv("TLLM_API_KEY", "sesame-123")
    faults = [(429, "slow down"), (503, "loading")]
    with serving(fault=lambda _: faults and faults.pop()) as server:
        ran = ask(server.url, "--traces", "--no-chat", "--extra-body", '{"top_k": 5}')
    assert [(row["id"], row["answer"], row["correct"]) for row in ran.rows] == [
        (i, str(i), True) for i in range(3)
    ]
    assert (ran.rows[0]["generations"], ran.rows[0]["tokens"]) == (11, 55)
    assert ran.rows[0]["trace"]["rounds"][0]["chosen"] == 0
    sent = {(body["path"], body["key"], body["top_k"]) for body in server.bodies}
    assert sent == {("/v1/completions", "Bearer sesame-123", 5)}
    with serving(fault=lambda _: (401, "sesame-123 is wrong")) as server:
        denied = ask(server.url)
    assert (denied.status, "Check $TLLM_API_KEY" in denied.stderr) == (2, True)
    assert "sesame" not in ran.stdout + ran.stderr + denied.stderr


def test_a_server_gets_no_penalty_unasked_and_what_it_refuses_is_said(ask):
    with serving() as server:
        for flags, penalty in (([], 1), (["--repetition-penalty", 1.2], 1.2)):
            ask(server.url, *flags)
            assert server.bodies[-1]["repetition_penalty"] == penalty
    with mock_server(like=OpenAI(lambda _: {boxed(1): 0}, reasons=True)) as server:
        ran = ask(server.url)
    assert [row["answer"] for row in ran.rows] == ["1"] * 3
    assert "refuses a temperature" in ran.stderr


def test_baselines_get_the_same_budget(ask, tmp_path):
    with serving() as server:
        ran = ask(
            server.url, "--baselines", "--out", tmp_path / "a.jsonl", "--require", "accuracy>=1"
        )
    metrics = ran.result["metrics"]
    assert metrics["tokens"] == metrics["vote_tokens"] == 3 * 55
    assert (metrics["single_tokens"], metrics["random_tokens"]) == (3 * 5, 3 * 35)
    assert metrics["vote_accuracy"] == metrics["mean_accuracy"] == 1
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "q.jsonl"]


@pytest.mark.parametrize(
    ("fault", "status", "message", "ids"),
    [
        ((503, "gone"), 1, "answered 503", [0]),
        ((200, "<html>"), 1, "did not send JSON", [0]),
        ((200, {"choices": []}), 1, "sent no completion", [0]),
        ((302, ""), 1, "redirects", [0]),
        ((400, "exceeds the context size"), 2, "q.jsonl:2: the context overflows", [0, 2]),
    ],
)
def test_finished_answers_outlive_a_failure(ask, fault, status, message, ids):
    with serving(fault=lambda prompt: "What is 1" in prompt and fault) as server:
        ran = ask(server.url, "--concurrency", 1)
    assert (ran.status, [row["id"] for row in ran.rows]) == (status, ids)
    assert message in ran.stderr
    assert "--resume" in ran.stderr
    with serving() as server:
        resumed = ask(server.url, "--resume")
        assert not any("What is 0" in str(body) for body in server.bodies)
        assert resumed.rows == ask(server.url).rows


def test_servers_that_are_absent_slow_or_ambiguous(ask):
    with socket.socket() as unused:  # bound and not listening, so nothing else can answer
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        ran = ask(url)
        assert (ran.status, f"{url}/v1/models cannot be reached" in ran.stderr) == (1, True)
        plan = ask(url, "--dry-run").result["details"]["plan"]
        assert (plan["most_generations"], plan["most_tokens"]) == (33, 33 * 8)
        assert "takes no key" in ask(url.replace("//", "//me:secret@")).stderr
        assert "must be a URL" in ask(url.removeprefix("http://")).stderr
        assert "cannot set 'n'" in ask(url, "--extra-body", '{"n": 2}').stderr
    with serving(delay=0.5) as server:
        assert "--timeout" in ask(server.url, "--timeout", 0.05, "--retries", 1).stderr
    with serving(models=("a", "b")) as server:
        assert "Choose from: a, b" in ask(server.url).stderr


def test_rewards(ask, tmp_path):
    (tmp_path / "r.py").write_text("def odd(q, s, answer): return int(answer) % 2\nreward = max")

    def rewards(name):
        rows = ask(server.url, "--reward", name, "--traces").rows
        return [row["trace"]["rounds"][0]["ideas"][0]["reward"] for row in rows]

    with serving() as server:
        assert rewards(f"{tmp_path}/r.py:odd") == [0, 1, 0]
        assert rewards("none") == [None] * 3
        write_rows(tmp_path / "q.jsonl", [QUESTIONS[0], QUESTIONS[1] | {"answer": "Hm. #### 7"}])
        assert rewards("oracle") == [1, 0]
        assert "reward function failed" in ask(server.url, "--reward", tmp_path / "r.py").stderr
        assert ask(server.url, "--reward", f"{tmp_path}/r.py:even").status == 2


def test_a_local_model_is_seeded_by_question_and_checked_for_room(tiny, tmp_path):
    def run(rows, *flags):
        questions = write_rows(tmp_path / "q.jsonl", rows)
        return tllm("steer", "reason", "--model", tiny(), "--questions", questions, *SMALL, *flags)

    forwards = run(QUESTIONS, "--traces")
    assert forwards.rows == run(QUESTIONS[::-1], "--traces").rows[::-1]
    assert len(set(forwards.rows[0]["trace"]["solutions"])) == 3
    assert math.isclose(forwards.rows[0]["tokens"], 5 * 8, abs_tol=8)
    assert "no readable answer" in forwards.stderr
    ran = run([QUESTIONS[0], {"question": "why " * 99}])
    assert (ran.status, ran.stdout, "q.jsonl:2: " in ran.stderr) == (2, "", True)


def test_a_key_is_not_sent_in_the_clear(monkeypatch):
    monkeypatch.setenv("TLLM_API_KEY", "secret")
    monkeypatch.delattr("httpx2.Client")  # so that nothing could be sent
    with pytest.raises(InputError, match="unencrypted"):
        Endpoint(EndpointSettings(url="HTTP://model.invalid/v1"), "m")
