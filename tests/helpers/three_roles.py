"""Run one program as client, server and dealer, in threads joined by real sockets."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.protocol import curves
from tllm.ops.mpc_infer.protocol.dealing import Dealing
from tllm.ops.mpc_infer.protocol.emulator import Emulator, signed
from tllm.ops.mpc_infer.protocol.kernels import best_kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.party import Party
from tllm.ops.mpc_infer.protocol.values import Secret
from tllm.ops.mpc_infer.services.masked_weights import masks


@cache
def kernels():
    return best_kernels(torch.device("cpu"))


@cache
def tables():
    every = [*curves.GAPS.values(), curves.POWER, curves.HIGH_POWER, curves.ROOT, curves.LOG]
    return {name: table for curve in every for name, table in curve.tables().items()}


class Tapped(Channel):
    """It keeps the words that arrive."""

    def __init__(self, connection, name):
        super().__init__(connection, name, 60)
        self.heard = []

    def receive_words(self, *shape):
        self.heard.append(super().receive_words(*shape))
        return self.heard[-1]

    def exchange(self, words):
        self.heard.append(super().exchange(words))
        return self.heard[-1]


def run_roles(program, *, exact=False, owned=None):
    """`program(engine, role)` is each role's outcome. Then the channels, by (own, peer)."""
    links = {}
    for a, b in (("client", "server"), ("client", "dealer"), ("server", "dealer")):
        links[a, b], links[b, a] = map(Tapped, socket.socketpair(), (b, a))
    held = dict.fromkeys(("client", "server", "dealer"), tables())
    if owned:
        drawn = dict(masks(b"k" * 32, owned.plan.layout))
        public = {"rotation": owned.tensors.get("rotation")} | tables()
        masked = {name: owned.tensors[name] - mask for name, mask in drawn.items()}
        held = {"client": public | masked, "server": owned.tensors, "dealer": public | drawn}
    built = kernels()

    def play(role):
        first, second = (link for (own, _), link in links.items() if own == role)
        with first, second, torch.inference_mode():
            shared = built, held[role], Meter(lambda: (first.bytes, first.rounds))
            if role == "dealer":
                return program(Dealing(*shared, client=first, server=second, exact=exact), role)
            engine = Party(*shared, peer=first, dealer=second, owner=role == "server", exact=exact)
            return program(engine, role)

    with ThreadPoolExecutor(3) as pool:
        return dict(zip(held, pool.map(play, held), strict=True)), links


def evaluate(function, values, fraction, *, mode="fast"):
    """`function(engine, secret)` on shares of `values`, and whether all stayed in range."""
    words = (values.double() * 2.0**fraction).round().long()
    if mode == "emulator":
        engine = Emulator(kernels(), tables())
        out = function(engine, Secret(words, fraction))
        return signed(out.words, out.ring).double() / 2.0**out.fraction, not engine.checksum.any()
    mine = SecureRandom().words(*words.shape)
    shares = {"client": mine, "server": words - mine, "dealer": torch.zeros_like(words)}
    found, _ = run_roles(
        lambda engine, role: (function(engine, Secret(shares[role], fraction)), engine.checksum),
        exact=mode == "exact",
    )
    (a, first), (b, second) = found["client"], found["server"]
    return signed(a.words + b.words, a.ring).double() / 2.0**a.fraction, not (first + second).any()
