"""A dealer and a server in their own processes, and sessions with them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tllm.ops.mpc_infer import Network, RunOptions, ServeSettings
from tllm.ops.mpc_infer.network.connections import Connector
from tllm.ops.mpc_infer.protocol.kernels import kernels_for
from tllm.ops.mpc_infer.services.client import Session
from tllm.ops.mpc_infer.services.local import services

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
Sessions = Callable[[], AbstractContextManager[Session]]


@contextmanager
def serving(model: str, settings: ServeSettings) -> Iterator[Sessions]:
    endpoint, kernels = Connector("client", Network()), kernels_for(RunOptions())

    @contextmanager
    def session() -> Iterator[Session]:
        with Session(endpoint, kernels) as opened:
            opened.meet_server(endpoint.address("", server))
            opened.meet_dealer(endpoint.address("", dealer))
            yield opened

    with services(MODELS[model], settings, Network(), RunOptions()) as (server, dealer):
        yield session
