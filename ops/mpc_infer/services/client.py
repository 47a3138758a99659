"""The client's side of a session: tokens go in as shares, and only answers come out."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from tllm.ops.core.errors import RunError
from tllm.ops.core.progress import progress
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.mpc_infer.network.connections import Address, Connector, PeerError
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.program.messages import Bill, Hello, Join, Offer, Ready, StepMessage
from tllm.ops.mpc_infer.program.transformer import Transformer, read_logits
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Costs, Meter
from tllm.ops.mpc_infer.protocol.party import Party
from tllm.ops.mpc_infer.services.masked_weights import fetch_setup
from tllm.ops.mpc_infer.services.vocabulary import unpack_tokenizer
from tllm.ops.mpc_infer.settings import Role


class Withheld(RunError):
    """A value left its range, so the protocol gave no answer in place of a wrong one."""


class Session(ExitStack):
    """Call `meet_server`, then `meet_dealer`, any steps, and `finish`."""

    def __init__(self, endpoint: Connector, kernels: Kernels) -> None:
        super().__init__()
        self._endpoint, self.kernels = endpoint, kernels

    def _connect(self, address: Address, role: Role) -> Channel:
        connection = self._endpoint.connect(address, role)
        return self.enter_context(Channel(connection, role, self._endpoint.timeout))

    def meet_server(self, address: Address) -> None:
        server = self._server = self._connect(address, "server")
        self.meter = Meter(lambda: (server.bytes, server.rounds))
        with self.meter("weights"):
            server.send(Hello(version=1))
            self.offer = server.receive(Offer)
            self._tensors = fetch_setup(server, self.offer)
        self.encoder = Encoder(unpack_tokenizer(self._tensors.pop("tokenizer")))

    def meet_dealer(self, address: Address) -> None:
        plan, device = self.offer.plan, self.kernels.device
        with self.meter("masks"):
            self._server.send(Ready())
            self._server.receive(Ready)
            self._dealer = self._connect(address, "dealer")
            self._dealer.send(Join(version=1, session=self.offer.session))
            tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
            links = {"peer": self._server, "dealer": self._dealer}
            party = Party(self.kernels, tensors, self.meter, **links, owner=False, exact=plan.exact)
        self._model = Transformer(party, plan)

    @torch.inference_mode()
    def _step(self, tokens: Sequence[int], answers: int, *, logits: bool) -> Tensor:
        step = StepMessage(tokens=len(tokens), answers=answers, logits=logits)
        self._server.send(step)
        with progress("Reading the prompt" if len(tokens) > 1 else None, len(tokens)) as advance:
            return self._model.step(step, tokens, advance).cpu()

    def _withheld(self) -> Withheld:
        return Withheld(
            "A value left the range that the server calibrated for, so the answer is withheld. Its "
            "owner can raise --margin, calibrate on text like this, or use --protocol baseline."
        )

    def next_tokens(self, tokens: Sequence[int], answers: int = 1) -> list[int]:
        """The most likely token after each of the last `answers` tokens."""
        labels, size = self._step(tokens, answers, logits=False), self.offer.plan.layout.vocabulary
        if not labels.all():
            raise self._withheld()
        if (labels > size).any():
            raise PeerError("The answer is not a token, so the server or the dealer is faulty.")
        return (size - labels).flatten().tolist()

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """After every token, up to a constant for each row."""
        if not (words := self._step(tokens, len(tokens), logits=True)).all():
            raise self._withheld()
        return read_logits(words)

    def finish(self) -> Costs:
        """End the session, and get the dealer's costs."""
        self._server.send(StepMessage(tokens=0))
        return self._dealer.receive(Bill).costs
