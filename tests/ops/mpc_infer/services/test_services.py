"""The roles over TCP, from the command line, with peers that misbehave."""

import json
import os
import shutil
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations
from pathlib import Path
from threading import Thread

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from three_roles import kernels
from transformers import AutoTokenizer

import forking
from support import ROOT, background, rewrite_weights, stock, tllm
from tllm.ops.mpc_infer import Network, ServeSettings, deal, serve
from tllm.ops.mpc_infer.network.connections import Connector, PeerError
from tllm.ops.mpc_infer.network.wire import HEADER, Channel
from tllm.ops.mpc_infer.program.messages import Hello, Join, Offer, Ready, StepMessage
from tllm.ops.mpc_infer.program.transformer import Transformer
from tllm.ops.mpc_infer.services.client import Session

SAMPLES = ROOT / "tests/samples/v1"
PROMPT = "Paris is located in"
ROLES = ("client", "server", "dealer")


@pytest.fixture(scope="module")
def dealer():
    kernels()
    return background(deal)


@pytest.fixture(scope="module")
def peers(tiny, dealer):
    server = background(serve, tiny(), dealer=dealer)
    return {"server": server, "dealer": dealer}


@pytest.fixture(scope="module")
def impatient(tiny, dealer):
    return background(serve, tiny(), dealer=dealer, network=Network(timeout=3))


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder for each role's machine, and those of a second client and of an uninvited one."""
    folder = tmp_path_factory.mktemp("tls")
    machines = {role: role for role in ROLES} | {"second": "client", "uninvited": "client"}
    for name, role in machines.items():
        assert tllm("mpc-infer", "certificates", "--role", role, "--out", folder / name).status == 0
    for name, other in permutations(machines, 2):
        if name != "uninvited" and machines[name] != machines[other]:
            shutil.copy(folder / name / f"{machines[name]}.crt", folder / other / f"{name}.crt")
    return folder


def query(peers, *flags, prompt=PROMPT, **options):
    addresses = [part for name, address in peers.items() for part in (f"--{name}", address)]
    asked = ["--prompt", prompt] * bool(prompt)
    return tllm("mpc-infer", "query", *asked, "--max-new-tokens", 3, *addresses, *flags, **options)


def prefixed_answer(folder, prompt, tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, str):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(prompt).input_ids]])
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = ids.input_ids
    flags = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    answer = stock(folder).generate(ids, max_new_tokens=tokens, **flags)[0, ids.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


def connect(address, role="server"):
    endpoint = Connector("client", Network(timeout=30))
    return Channel(endpoint.connect(endpoint.address("", address), role), role, 30)


@contextmanager
def session_with(peers):
    endpoint = Connector("client", Network(timeout=30))
    with Session(endpoint, kernels()) as session:
        session.meet_server(endpoint.address("", peers["server"]))
        session.meet_dealer(endpoint.address("", peers["dealer"]))
        yield session


def test_a_query_gives_the_float_answer_and_costs_that_add_up(tiny, peers):
    result = query(peers).result
    metrics, details = result["metrics"], result["details"]
    assert metrics["text"] == prefixed_answer(tiny(), PROMPT, 3)
    for name in ("online_bytes", "rounds", "dealer_bytes"):
        assert metrics[name] == sum(row[name] for row in details["operators"]) > 0
    assert details["projected_seconds"]["wan"] > metrics["rounds"] * 0.02
    other = query(peers, "--prompt-file", "-", prompt="", stdin="Paris is located Rome\r\n").result
    assert other["details"]["prompt_tokens"] == details["prompt_tokens"]
    assert other["metrics"]["online_bytes"] == metrics["online_bytes"]


def test_masked_weights_are_fetched_once_and_again_if_damaged(peers, tmp_path, monkeypatch):
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path))
    first, second = (query(peers).result["metrics"] for _ in range(2))
    assert first["setup_bytes"] > 10**6 > 10**4 > second["setup_bytes"]
    (cached,) = tmp_path.glob("mpc-infer/setup-*")
    cached.write_bytes(cached.read_bytes()[:-9] + b"damaged!!")
    third = query(peers).result["metrics"]
    assert (third["setup_bytes"], third["text"]) == (first["setup_bytes"], first["text"])


def test_logits_need_the_owners_consent(tiny, peers):
    ran = query(peers, "--score")
    assert (ran.status, "--release-logits" in ran.stderr) == (2, True)
    with session_with(peers) as session, pytest.raises(PeerError, match=r"--release-logits|closed"):
        session.logits([5, 6])
    open_to_it = ServeSettings(release_logits=True, protocol="baseline")
    server = background(serve, tiny(), dealer=peers["dealer"], settings=open_to_it)
    ids = torch.tensor([[0, *AutoTokenizer.from_pretrained(tiny())(PROMPT).input_ids]])
    loss = stock(tiny())(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)).loss
    found = query(peers | {"server": server}, "--score").result["metrics"]["perplexity"]
    assert found == pytest.approx(loss.exp().item(), rel=0.01)


def test_padding_hides_where_the_answer_ends(scratch_model, dealer):
    def always_end(tensors):
        tensors["transformer.ln_f.bias"] += 40 * tensors["transformer.wte.weight"][1]
        return tensors

    rewrite_weights(scratch_model, always_end)
    peers = {"server": background(serve, scratch_model, dealer=dealer), "dealer": dealer}
    short, padded = (query(peers, *flags).result["metrics"] for flags in ([], ["--pad-answer"]))
    assert short["text"] == padded["text"] == ""
    assert padded["rounds"] > 2.5 * short["rounds"]


def test_a_value_out_of_range_gives_no_answer_and_padding_hides_it(
    tiny, peers, dealer, tmp_path, monkeypatch
):
    file = tmp_path / "ranges.json"
    assert tllm("mpc-infer", "calibrate", "--model", tiny(), "--out", file).status == 0
    content = json.loads(file.read_text())
    content["blocks"][1]["mlp_norm"] = {"lowest": 1e-3, "highest": 2e-3, "peak": 0.1}
    file.write_text(json.dumps(content))
    server = background(serve, tiny(), dealer=dealer, settings=ServeSettings(calibration=file))
    ran = query({"server": server, "dealer": dealer})
    assert (ran.status, ran.stdout, "withheld" in ran.stderr) == (1, "", True)
    seen, check = [], Transformer.check
    monkeypatch.setattr(Transformer, "check", lambda m, step: seen.append(step) or check(m, step))
    assert query({"server": server, "dealer": dealer}, "--pad-answer").status == 1
    failed, seen[:] = sorted(step.tokens for step in seen), []
    assert query(peers, "--pad-answer").status == 0
    assert failed == sorted(step.tokens for step in seen)
    assert failed.count(1) >= 2


def test_idle_connections_hold_up_nobody(peers):
    with ExitStack() as idle:
        for role in ("server", "dealer") * 70:
            idle.enter_context(connect(peers[role], role))
        idle.enter_context(connect(peers["server"])).send(Hello(version=1))
        assert query(peers, "--timeout", 20).status == 0


def test_the_dealer_cannot_pose_as_the_server(keys, tmp_path):
    """It signs a server's certificate with its own key, which the client trusts."""
    own = (keys / "dealer/dealer.pem").read_bytes()
    key, issuer = load_pem_private_key(own, None), x509.load_pem_x509_certificate(own)
    forged = x509.CertificateBuilder(
        issuer.subject,
        x509.load_pem_x509_certificate((keys / "dealer/server.crt").read_bytes()).subject,
        key.public_key(),
        1,
        issuer.not_valid_before_utc,
        issuer.not_valid_after_utc,
    ).sign(key, None)
    folder = shutil.copytree(keys / "dealer", tmp_path / "dealer")
    secret = own[: own.index(b"-----BEGIN CERT")]
    (folder / "server.pem").write_bytes(secret + forged.public_bytes(Encoding.PEM))
    posing = Connector("server", Network(identity=folder / "server.pem"))

    def play(listener):
        with suppress(PeerError):
            posing.secure(listener.accept()[0], "client").close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=play, args=[listener], daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        ran = query({"server": address}, "--identity", keys / "client/client.pem")
    assert "CERTIFICATE_VERIFY_FAILED" in ran.stderr


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        HEADER.pack(b"M", 2**60),
        HEADER.pack(b"M", 4) + b"\x80\x04K.",
        HEADER.pack(b"M", 13) + b'{"version":2}',
        HEADER.pack(b"W", 8) + bytes(8),
    ],
    ids=["silence", "http", "huge", "pickle", "version", "words"],
)
def test_the_server_refuses_nonsense_and_goes_on(impatient, sent):
    with connect(impatient) as server:
        server.connection.send(sent)
        with pytest.raises(PeerError, match=r"stalled for 3 s|not allow|another version"):
            server.receive(Offer)
    with connect(impatient) as server:
        server.send(Hello(version=1))
        assert server.receive(Offer).plan.layout.width == 32


def test_both_services_outlive_a_client_that_dies_in_a_step_or_asks_too_much(peers):
    with session_with(peers) as session:
        session._server.send(StepMessage(tokens=5, answers=1))
    with session_with(peers) as session:
        session._server.send(StepMessage(tokens=160))
        with pytest.raises(PeerError, match="room for 159 tokens"):
            session._server.receive(Ready)
    assert "1 to 158" in query(peers, prompt="harp " * 200).stderr
    assert query(peers).status == 0


def test_a_sessions_material_cannot_be_had_twice(peers):
    with session_with(peers) as session, connect(peers["dealer"], "dealer") as again:
        again.send(Join(version=1, session=session.offer.session))
        with pytest.raises(PeerError, match="unknown or used"):
            again.receive_words(4)


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [("dies", "closed"), ("stalls", "stalled"), ("drips", "stalled"), ("babbles", "not allow")],
)
def test_a_faulty_server_gives_the_client_a_clear_error(behaviour, message):
    def play(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            connection.recv(100)
            if behaviour == "babbles":
                connection.send(bytes(range(100)))
            if behaviour == "drips":
                connection.send(HEADER.pack(b"M", 1000))
                for _ in range(8):
                    time.sleep(0.2)
                    connection.send(b" ")
            if behaviour == "stalls":
                connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=play, args=[listener], daemon=True).start()
        ran = query({"server": f"127.0.0.1:{listener.getsockname()[1]}"}, "--timeout", 0.5)
    assert (ran.status, message in ran.stderr) == (1, True)


def test_a_missing_dealer_is_named(tiny):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{unused.getsockname()[1]}"
        ran = query({"server": background(serve, tiny(), dealer=nobody), "dealer": nobody})
    assert f"The server says: The dealer at {nobody} cannot be reached" in ran.stderr


def test_three_processes_with_mutual_tls(tiny, keys):
    folder = tiny("llama", chat=True)

    def start(role, *flags):
        flags = (*flags, "--listen", "127.0.0.1:0", "--identity", keys / role / f"{role}.pem")
        name = "serve" if role == "server" else role
        reader, writer = os.pipe()
        process = forking.start(["mpc-infer", name, *flags], writer, 2)
        os.close(writer)
        stack.callback(process.kill)
        stdout = stack.enter_context(os.fdopen(reader))
        return (process, stdout), json.loads(stdout.readline())["listening"]

    with ExitStack() as stack:
        dealing, dealer = start("dealer", "--sessions", 2)
        serving, server = start("server", "--model", folder, "--dealer", dealer, "--sessions", 4)
        peers = {"server": server, "dealer": dealer}
        assert "TLS" in query(peers, "--identity", keys / "uninvited/client.pem").stderr
        assert query(peers).status == 1
        posing = Connector("server", Network(identity=keys / "server/server.pem"))
        with Channel(posing.connect(posing.address("", dealer), "dealer"), "dealer", 30) as channel:
            channel.send(Join(version=1, session="0" * 32))
            with pytest.raises(PeerError, match=r"closed|certificate"):
                channel.receive_words(4)
        client = ["--identity", keys / "client/client.pem"]
        assert "not a server's" in query({"server": dealer, "dealer": dealer}, *client).stderr
        wanted = prefixed_answer(folder, [{"role": "user", "content": PROMPT}], 3)
        for name in ("client", "second"):
            ran = query(peers, "--identity", keys / name / "client.pem")
            assert ran.result["metrics"]["text"] == wanted
        for (process, stdout), counts in ((serving, (4, 2)), (dealing, (2, 0))):
            assert tuple(json.loads(stdout.read())["metrics"].values()) == counts
            process.join()
            assert process.exitcode == 0


@pytest.mark.pretrained
def test_a_pretrained_model_with_all_roles_started_locally():
    name, prompt = "distilbert/distilgpt2", "The ship sailed across the"
    ran = tllm("mpc-infer", "--model", name, "--prompt", prompt, "--max-new-tokens", 4)
    assert ran.result["metrics"]["text"] == prefixed_answer(name, prompt, 4)


def test_a_version_1_calibration_serves(dealer):
    settings = ServeSettings(calibration=SAMPLES / "calibration.json", exact=True)
    server = background(serve, SAMPLES / "base", dealer=dealer, settings=settings)
    result = query({"server": server, "dealer": dealer}).result
    assert result["metrics"]["text"] == prefixed_answer(SAMPLES / "base", PROMPT, 3)
    assert result["details"]["narrow"]["norm"] == "5 of 5"


def test_identities_are_private_and_never_replaced_by_accident(keys, tmp_path):
    for role in ROLES:
        secret = [path for path in (keys / role).iterdir() if "PRIVATE KEY" in path.read_text()]
        assert [(p.name, p.stat().st_mode & 0o777) for p in secret] == [(f"{role}.pem", 0o600)]
    make = ["mpc-infer", "certificates", "--role", "server", "--out"]
    assert "--force" in tllm(*make, keys / "server").stderr
    (tmp_path / "server.pem").write_text("someone else's key")
    assert tllm(*make, tmp_path, "--force").status == 2
    assert list(tmp_path.iterdir()) == [tmp_path / "server.pem"]


def test_bad_input_is_refused_before_any_work(tiny, keys, tmp_path):
    newer = Path(shutil.copy(SAMPLES / "calibration.json", tmp_path / "newer.json"))
    newer.write_text(newer.read_text().replace('"format_version": 1', '"format_version": 2'))
    local, dry = ["--prompt", "a", "--model", tiny()], "--dry-run"
    for arguments, message in [
        (["--prompt", " ", "--model", tiny()], "empty"),
        (["--model", tiny()], "--prompt-file"),
        (["--prompt", "a", "--model", tiny("opt")], "not opt"),
        ([*local, "--calibration", SAMPLES / "calibration.json"], "other weights"),
        ([*local, "--calibration", newer], "newer"),
        ([*local, "--calibration", tiny() / "config.json"], "not a calibration"),
        ([*local, "--margin", 0.5], "--margin"),
        ([*local, "--require", "text>1"], "no such metric"),
        (["dealer", dry, "--listen", "0.0.0.0:1"], "--identity"),
        (["dealer", dry, "--listen", "seven"], "HOST:PORT"),
        (["dealer", dry, "--identity", keys / "client/client.pem"], "the client's identity"),
        (["dealer", dry, "--identity", keys / "client/dealer.crt"], "holds no key"),
        (["dealer", dry, "--identity", shutil.copy(keys / "dealer/dealer.pem", tmp_path)], ".crt"),
        (["dealer", dry, "--identity", newer], "Copy it again"),
        (["query", dry, "--prompt", "a", "--server", "model.invalid:1"], "--identity"),
    ]:
        ran = tllm("mpc-infer", *arguments)
        assert (ran.status, message in ran.stderr) == (2, True), ran.stderr
