"""The dealer's service: pair a server with its client, and supply that session's randomness."""

import math
import socket
from queue import Empty, SimpleQueue
from threading import Lock

import torch
from torch import Tensor

from tllm.ops.core.errors import first_line
from tllm.ops.core.progress import log
from tllm.ops.mpc_infer.network.connections import Connector, PeerError, check_role
from tllm.ops.mpc_infer.network.lobby import Introduced, Lobby
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.program.messages import Bill, Join, Order, Ready, StepMessage
from tllm.ops.mpc_infer.program.transformer import Transformer, table_shapes
from tllm.ops.mpc_infer.protocol.dealing import Dealing
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.services.masked_weights import masks
from tllm.ops.mpc_infer.settings import Role


class Dealer:
    def __init__(self, endpoint: Connector, kernels: Kernels) -> None:
        self._endpoint, self._kernels = endpoint, kernels
        self._waiting: dict[str, SimpleQueue[Channel]] = {}
        self._masks: dict[str, dict[str, Tensor]] = {}
        self._lock = Lock()
        self.outcomes: list[bool] = []

    def run(self, listener: socket.socket, sessions: int | None) -> None:
        Lobby(self._attend).run(listener, lambda: len(self.outcomes) >= (sessions or math.inf))

    def _attend(self, connection: socket.socket, introduced: Introduced) -> None:
        channel = None
        try:
            endpoint = self._endpoint
            channel = Channel(endpoint.secure(connection, "peer"), "peer", endpoint.timeout)
            join = channel.receive(Join)
            role: Role = "server" if join.order else "client"
            channel.name = role
            check_role(channel.connection, role)
            introduced()
            if join.order:
                with channel:
                    self._session(channel, join.session, join.order)
            elif queue := self._waiting.pop(join.session, None):
                queue.put(channel)
            else:
                raise PeerError("That session is unknown or used. Name the server's own --dealer.")
        except PeerError as error:
            log.warning(f"Turned a connection away. {error}")
            if channel:
                with channel:
                    channel.refuse(str(error))

    def _session(self, server: Channel, name: str, order: Order) -> None:
        queue: SimpleQueue[Channel] = SimpleQueue()
        if self._waiting.setdefault(name, queue) is not queue:
            raise PeerError("That session is already open.")
        finished = False
        try:
            server.send(Ready())
            with queue.get(timeout=self._endpoint.timeout) as client:
                self._deal(client, server, order)
            finished = True
        except Empty:
            log.warning("A session's client never came.")
        except Exception as error:  # one session's failure must not end the service
            log.warning(f"A session failed. {first_line(error)}")
        finally:
            self._waiting.pop(name, None)
            self.outcomes.append(finished)

    def _weight_masks(self, order: Order) -> dict[str, Tensor]:
        """The latest model's stay in memory."""
        layout, device = order.plan.layout, self._kernels.device
        with self._lock:
            if (name := f"{order.mask_key} {layout}") not in self._masks:
                self._masks.clear()
                zero = torch.zeros((), dtype=torch.int64, device=device)
                tables = {name: zero.expand(shape) for name, shape in table_shapes(layout).items()}
                drawn = masks(bytes.fromhex(order.mask_key), layout)
                self._masks[name] = tables | {name: mask.to(device) for name, mask in drawn}
            return self._masks[name]

    @torch.inference_mode()
    def _deal(self, client: Channel, server: Channel, order: Order) -> None:
        meter, plan = Meter(lambda: (client.bytes + server.bytes, 0)), order.plan
        with meter("masks"):
            tensors = self._weight_masks(order)
            engine = Dealing(
                self._kernels, tensors, meter, client=client, server=server, exact=plan.exact
            )
        model = Transformer(engine, plan)
        while (step := server.receive(StepMessage)).tokens:
            model.step(step)
        client.send(Bill(costs=meter.costs))
