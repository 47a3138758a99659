"""The operations of `tllm mpc-infer`. Each checks its input before it imports torch."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import LIBRARIES, Footprint, MemoryEstimate, estimate
from tllm.ops.core.lifecycle.operation import current_call, operation, planned
from tllm.ops.core.lifecycle.outputs import output_file, publish_file
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result, unmet
from tllm.ops.core.settings import DataFile, Flag, MainModel, Place
from tllm.ops.core.storage.publishing import OutputFile, replace_files
from tllm.ops.core.storage.text_files import read_text
from tllm.ops.mpc_infer.network.connections import Address, Connector
from tllm.ops.mpc_infer.program.calibration import (
    cache_calibration,
    is_calibration,
    stored_calibration,
)
from tllm.ops.mpc_infer.program.supported import open_supported
from tllm.ops.mpc_infer.services.report import METRICS
from tllm.ops.mpc_infer.settings import (
    DEALER_ADDRESS,
    MARGIN,
    SERVER_ADDRESS,
    TIMEOUT,
    Network,
    QuerySettings,
    Role,
    ServeSettings,
)

if TYPE_CHECKING:
    from tllm.ops.mpc_infer.services.dealer import Dealer
    from tllm.ops.mpc_infer.services.server import Server

Announce = Annotated[Callable[[str], None], Flag(hidden=True)]
_QUERY_METRICS = ("text", *METRICS)
_SERVICE_METRICS = ("sessions", "failed")
_CALIBRATED = ("narrow_norms", "narrow_activations", "narrow_softmaxes", "prefix_tokens", "tokens")


def _estimate(checkpoint: Checkpoint, options: RunOptions, roles: int = 1) -> MemoryEstimate:
    """Of main memory. A role holds the weights in 64 bits, or in 32 beside a folded copy."""
    model = Footprint(checkpoint, options.replace(device="cpu"))
    return estimate(model.reading() + (2 * roles - 1) * model.weights + (roles - 1) * LIBRARIES)


def _prompt(text: str | None, file: Place | None) -> str:
    if (text is None) == (file is None):
        raise InputError("Give either --prompt TEXT or --prompt-file FILE.")
    prompt = text or "" if file is None else read_text(file).rstrip("\n")
    if not prompt.strip():
        raise InputError("The prompt is empty. Give the model something to continue.")
    return prompt


@operation("mpc-infer query", METRICS, one_device=True)
def query(
    prompt: str | None = None,
    *,
    prompt_file: Annotated[DataFile | None, Flag("FILE")] = None,
    server: Annotated[str, Flag("HOST:PORT")] = SERVER_ADDRESS,
    dealer: Annotated[str, Flag("HOST:PORT")] = DEALER_ADDRESS,
    settings: QuerySettings = QuerySettings(),
    network: Network = Network(),
    options: RunOptions = RunOptions(),
) -> Result:
    """Complete `prompt` with a server's model. Neither the server nor the dealer sees it.

    Args:
        prompt: The prompt.
        prompt_file: The prompt, from a file or -. Other users cannot see it in ps.
        server: Where the server listens.
        dealer: Where the dealer listens.
        network: The TLS identity and the timeout.
    """
    prompt = _prompt(prompt, prompt_file)
    endpoint = Connector("client", network)
    peers = {
        name: endpoint.address(f"--{name}", text)
        for name, text in (("server", server), ("dealer", dealer))
    }
    if options.dry_run:
        return planned("text", **{name: str(peer) for name, peer in peers.items()})
    from tllm.ops.mpc_infer.protocol.kernels import kernels_for
    from tllm.ops.mpc_infer.services.asking import ask

    found = ask(prompt, settings, endpoint, kernels_for(options), **peers)
    metrics = dict.fromkeys(_QUERY_METRICS) | found.metrics
    return replace(found, metrics=metrics)


@operation("mpc-infer", METRICS, one_device=True)
def infer_locally(
    prompt: str | None = None,
    *,
    prompt_file: Annotated[DataFile | None, Flag("FILE")] = None,
    model: MainModel = DEFAULT_MODEL,
    serving: Annotated[
        ServeSettings, Flag(only=("protocol", "silu", "calibration", "margin", "exact"))
    ] = ServeSettings(),
    settings: QuerySettings = QuerySettings(),
    timeout: float = TIMEOUT,
    options: RunOptions = RunOptions(),
) -> Result:
    """Run all three roles here, as a demonstration: one operator sees everything.

    Args:
        prompt: The prompt.
        prompt_file: The prompt, from a file or -. Other users cannot see it in ps.
        serving: The owner's choices.
        timeout: Seconds to wait for a silent peer.
    """
    prompt = _prompt(prompt, prompt_file)
    network, checkpoint = Network(timeout=timeout), open_supported(model, options)
    calibration = stored_calibration(checkpoint, serving.calibration)
    if options.dry_run:
        plan = {"model": str(checkpoint.folder), "calibrated": calibration is not None}
        return planned("text", **plan, estimate=_estimate(checkpoint, options, roles=3))
    from tllm.ops.mpc_infer.services.local import services

    with TemporaryDirectory() as folder:
        if calibration is None:  # here, so that its progress shows
            from tllm.ops.mpc_infer.services.owner import calibrated

            calibration, _ = calibrated(checkpoint, options)
            cache_calibration(checkpoint, calibration)
        (handed := Path(folder, "calibration.json")).write_bytes(calibration.encode())
        serving = serving.replace(calibration=handed, release_logits=settings.score)
        log.info("Starting a dealer and a server on this machine.")
        with services(model, serving, network, options) as (server, dealer):
            peers = {"server": str(server), "dealer": str(dealer)}
            found = query(prompt, **peers, settings=settings, network=network, options=options)
    return found


def _run_service(
    service: "Dealer | Server",
    listener: socket.socket,
    sessions: int | None,
    announce: Announce,
) -> Result:
    """Ctrl-C is how a service with no limit ends."""
    with suppress(*[KeyboardInterrupt] * (sessions is None)):
        announce(str(Address(*listener.getsockname()[:2])))
        service.run(listener, sessions)
    metrics = {"sessions": len(service.outcomes), "failed": service.outcomes.count(False)}
    return Result(metrics=metrics)


@operation("mpc-infer dealer", _SERVICE_METRICS, one_device=True)
def deal(
    *,
    listen: Annotated[str, Flag("HOST:PORT")] = DEALER_ADDRESS,
    sessions: PositiveInt | None = None,
    network: Network = Network(),
    options: RunOptions = RunOptions(),
    announce: Announce = lambda _: None,
) -> Result:
    """Supply randomness until `sessions` have ended. `announce` gets the address once it is up.

    Args:
        listen: Where to listen. Port 0 is any free one.
        sessions: End after this many. Default: at Ctrl-C.
        network: The TLS identity and the timeout.
        announce: Called with the address, once the service is up.
    """
    endpoint = Connector("dealer", network)
    address = endpoint.address("--listen", listen)
    if options.dry_run:
        return planned(listen=str(address))
    with endpoint.listen(address) as listener:
        from tllm.ops.mpc_infer.protocol.kernels import kernels_for
        from tllm.ops.mpc_infer.services.dealer import Dealer

        service = Dealer(endpoint, kernels_for(options))
        return _run_service(service, listener, sessions, announce)


@operation("mpc-infer serve", _SERVICE_METRICS, one_device=True)
def serve(
    model: MainModel = DEFAULT_MODEL,
    *,
    listen: Annotated[str, Flag("HOST:PORT")] = SERVER_ADDRESS,
    dealer: Annotated[str, Flag("HOST:PORT")] = DEALER_ADDRESS,
    sessions: PositiveInt | None = None,
    settings: ServeSettings = ServeSettings(),
    network: Network = Network(),
    options: RunOptions = RunOptions(),
    announce: Announce = lambda _: None,
) -> Result:
    """Serve `model` until `sessions` have ended. `announce` gets the address once it is up.

    Args:
        listen: Where to listen. Port 0 is any free one.
        dealer: Where the dealer listens.
        sessions: End after this many. Default: at Ctrl-C.
        network: The TLS identity and the timeout.
        announce: Called with the address, once the service is up.
    """
    endpoint = Connector("server", network)
    address, supplier = endpoint.address("--listen", listen), endpoint.address("--dealer", dealer)
    checkpoint = open_supported(model, options)
    calibration = stored_calibration(checkpoint, settings.calibration)
    if options.dry_run:
        plan = {"model": str(checkpoint.folder), "calibrated": calibration is not None}
        return planned(
            listen=str(address),
            dealer=str(supplier),
            **plan,
            estimate=_estimate(checkpoint, options),
        )
    with endpoint.listen(address) as listener:
        from tllm.ops.mpc_infer.protocol.kernels import kernels_for
        from tllm.ops.mpc_infer.services.owner import prepare
        from tllm.ops.mpc_infer.services.server import Server

        owned, logits = prepare(checkpoint, settings, options, calibration), settings.release_logits
        service = Server(owned, endpoint, supplier, kernels_for(options), logits=logits)
        return _run_service(service, listener, sessions, announce)


@operation("mpc-infer calibrate", _CALIBRATED, one_device=True)
def calibrate(
    model: MainModel = DEFAULT_MODEL,
    out: Place | None = None,
    *,
    corpus: DataFile | None = None,
    margin: float = MARGIN,
    force: bool = False,
    options: RunOptions = RunOptions(),
) -> Result:
    """Measure a model's ranges, into `out` or else the cache, where `serve` finds them.

    Args:
        out: The file to write. Default: the cache, where `serve` looks.
        corpus: Text like your clients', beside the model's own.
        margin: Room for values this many times the calibrated ones.
    """
    if options.device not in {"auto", "cpu"}:
        raise InputError("`tllm mpc-infer calibrate` runs on the CPU. Drop --device.")
    settings = ServeSettings(margin=margin)
    file = None if out is None else output_file(out, [corpus, model], is_calibration, force=force)
    documents = () if corpus is None else read_texts(corpus)
    checkpoint = open_supported(model, options)
    if options.dry_run:
        return planned(
            model=str(checkpoint.folder),
            documents=len(documents),
            estimate=_estimate(checkpoint, options),
        )
    from tllm.ops.mpc_infer.program.choosing import choose_plan
    from tllm.ops.mpc_infer.services.owner import calibrated

    calibration, layout = calibrated(checkpoint, options, documents)
    plan = choose_plan(layout, calibration, settings)
    shares = [sum(narrow) / len(narrow) for narrow in plan.narrow().values()]
    metrics = dict(zip(_CALIBRATED, [*shares, len(plan.prefix), calibration.tokens], strict=True))
    wide: dict[str, Any] = {
        name: [index for index, narrow in enumerate(chosen) if not narrow]
        for name, chosen in plan.narrow().items()
    }
    details = {"prefix": plan.prefix, "wide": wide}
    if file:
        return publish_file(file, calibration.encode(), metrics, details)
    if not unmet(current_call().requirements, metrics):
        cache_calibration(checkpoint, calibration)
    return Result(None, metrics, details)


@operation("mpc-infer certificates", ())
def make_certificates(
    out: Place,
    role: Role,
    *,
    days: Annotated[int, Field(ge=1, le=36500)] = 365,
    force: bool = False,
    options: RunOptions = RunOptions(),
) -> Result:
    """Write into the folder `out` ROLE.pem, which is secret, and ROLE.crt for the other roles.

    Args:
        out: The folder for ROLE.pem and ROLE.crt.
        role: The role that this machine plays.
        days: How long it is valid.
    """
    from tllm.ops.mpc_infer.network.certificates import identity, is_own

    folder = Path(out).expanduser().absolute()
    secret, public = (folder / f"{role}.{suffix}" for suffix in ("pem", "crt"))
    for path in (secret, public):
        OutputFile(path, force, is_own).check()
    if options.dry_run:
        return planned(out=str(folder))
    key, certificate = identity(role, days)
    replace_files({secret: key + certificate, public: certificate}, private=True)
    public.chmod(0o644)
    return Result(folder, details={"identity": str(secret), "certificate": str(public)})
