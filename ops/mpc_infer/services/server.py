"""The owner's service: a few clients at a time, and on to the next whatever happens."""

import secrets
import socket
from threading import Semaphore

import torch

from tllm.ops.core.errors import first_line
from tllm.ops.core.progress import log
from tllm.ops.mpc_infer.network.connections import Address, Connector, PeerError, check_role
from tllm.ops.mpc_infer.network.lobby import Introduced, Lobby
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.program.messages import (
    ChoiceMessage,
    Hello,
    Join,
    Offer,
    Order,
    Ready,
    StepMessage,
)
from tllm.ops.mpc_infer.program.transformer import Transformer
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.party import Party
from tllm.ops.mpc_infer.services.masked_weights import mask_key, send_setup, setup_name
from tllm.ops.mpc_infer.services.owner import Owned

_MOST_SESSIONS = 8


class Server:
    def __init__(
        self, owned: Owned, endpoint: Connector, dealer: Address, kernels: Kernels, *, logits: bool
    ) -> None:
        self._endpoint, self._dealer, self._kernels = endpoint, dealer, kernels
        self._plan, self._end_tokens, self._logits = owned.plan, owned.end_tokens, logits
        self._key = mask_key(owned.tensors, owned.plan.layout)
        self._tensors = {name: tensor.to(kernels.device) for name, tensor in owned.tensors.items()}
        self._places, self._running = Semaphore(_MOST_SESSIONS), set[Channel | None]()
        self.outcomes: list[bool] = []

    def run(self, listener: socket.socket, sessions: int | None) -> None:
        def is_done() -> bool:
            return sessions is not None and len(self.outcomes) >= sessions and not self._running

        Lobby(self._attend).run(listener, is_done)

    def _attend(self, connection: socket.socket, introduced: Introduced) -> None:
        client, finished = None, False
        try:
            connection = self._endpoint.secure(connection, "client")
            check_role(connection, "client")
            with Channel(connection, "client", self._endpoint.timeout) as client:
                try:
                    client.receive(Hello)
                    introduced()
                    self._running.add(client)
                    with self._places:
                        self._session(client)
                except PeerError as error:
                    client.refuse(str(error))
                    raise
            finished = True
        except Exception as error:  # one session's failure must not end the service
            log.warning(f"A session failed. {first_line(error)}")
        self.outcomes.append(finished)
        self._running.discard(client)

    @torch.inference_mode()
    def _session(self, client: Channel) -> None:
        plan, session = self._plan, secrets.token_hex(16)
        offer = Offer(
            session=session,
            setup=setup_name(self._key),
            plan=plan,
            end_tokens=self._end_tokens,
            tokenizer_words=len(self._tensors["tokenizer"]),
            releases_logits=self._logits,
        )
        client.send(offer)
        if client.receive(ChoiceMessage).needs_setup:
            send_setup(client, self._tensors, plan.layout, self._key)
        client.receive(Ready)
        connection = self._endpoint.connect(self._dealer, "dealer")
        with Channel(connection, "dealer", self._endpoint.timeout) as dealer:
            order = Order(plan=plan, mask_key=self._key.hex())
            dealer.send(Join(version=1, session=session, order=order))
            client.send(dealer.receive(Ready))
            links = {"peer": client, "dealer": dealer}
            party = Party(
                self._kernels, self._tensors, Meter(), **links, owner=True, exact=plan.exact
            )
            model = Transformer(party, plan)
            while (step := client.receive(StepMessage)).tokens:
                if step.logits and not self._logits:
                    raise PeerError("Logits need a server with --release-logits.")
                model.check(step)
                dealer.send(step)
                model.step(step)
            dealer.send(step)
        log.info(f"Served a session of {model.length - len(plan.prefix)} tokens.")
