"""The operations of `tllm mpc-infer`. Each checks its input before it imports torch."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, get_args

from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError, check_choice
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings, log
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.publishing import OutputFile, replace_files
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
    SERVER_ADDRESS,
    File,
    Network,
    QuerySettings,
    Role,
    ServeSettings,
)

if TYPE_CHECKING:
    from tllm.ops.mpc_infer.services.dealer import Dealer
    from tllm.ops.mpc_infer.services.server import Server

Announce = Callable[[str], None]
_ASKING, _SERVING, _NETWORK, _OPTIONS = QuerySettings(), ServeSettings(), Network(), RunOptions()
_QUERY_METRICS = ("text", *METRICS)
_SERVICE_METRICS = ("sessions", "failed")


def _planned(metrics: tuple[str, ...], **plan: object) -> Result:
    return Result(metrics=dict.fromkeys(metrics), details={"dry_run": True, **plan})


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise InputError("The prompt is empty. Give the model something to continue.")


def query(
    prompt: str,
    *,
    server: str = SERVER_ADDRESS,
    dealer: str = DEALER_ADDRESS,
    settings: QuerySettings = _ASKING,
    network: Network = _NETWORK,
    options: RunOptions = _OPTIONS,
) -> Result:
    """Complete `prompt` with a server's model. Neither the server nor the dealer sees it."""
    requirements = parse_requirements(options.require, METRICS)
    _check_prompt(prompt)
    with collecting_warnings() as warnings:
        endpoint = Connector("client", network)
        peers = {
            name: endpoint.address(f"--{name}", text)
            for name, text in (("server", server), ("dealer", dealer))
        }
        if options.dry_run:
            return _planned(_QUERY_METRICS, **{name: str(peer) for name, peer in peers.items()})
        from tllm.ops.mpc_infer.protocol.kernels import kernels_for
        from tllm.ops.mpc_infer.services.asking import ask

        found = ask(prompt, settings, endpoint, kernels_for(options), **peers)
    metrics = dict.fromkeys(_QUERY_METRICS) | found.metrics
    return replace(found, metrics=metrics, warnings=warnings, unmet=unmet(requirements, metrics))


def infer_locally(
    prompt: str,
    *,
    model: File = DEFAULT_MODEL,
    serving: ServeSettings = _SERVING,
    settings: QuerySettings = _ASKING,
    timeout: float = _NETWORK.timeout,
    options: RunOptions = _OPTIONS,
) -> Result:
    """Run all three roles here, as a demonstration: one operator sees everything."""
    parse_requirements(options.require, METRICS)
    _check_prompt(prompt)
    network, checkpoint = Network(timeout=timeout), open_supported(model, options)
    calibration = stored_calibration(checkpoint, serving.calibration)
    if options.dry_run:
        plan = {"model": str(checkpoint.folder), "calibrated": calibration is not None}
        return _planned(_QUERY_METRICS, **plan)
    from tllm.ops.mpc_infer.services.local import services

    with collecting_warnings() as warnings, TemporaryDirectory() as folder:
        if calibration is None:  # here, so that its progress shows
            from tllm.ops.mpc_infer.services.owner import calibrated

            calibration, _ = calibrated(checkpoint, options)
            cache_calibration(checkpoint, calibration)
        (handed := Path(folder, "calibration.json")).write_bytes(calibration.encode())
        serving = replace(serving, calibration=handed, release_logits=settings.score)
        log.info("Starting a dealer and a server on this machine.")
        with services(model, serving, network, options) as (server, dealer):
            peers = {"server": str(server), "dealer": str(dealer)}
            found = query(prompt, **peers, settings=settings, network=network, options=options)
    return replace(found, warnings=warnings + found.warnings)


def _run_service(
    service: "Dealer | Server",
    listener: socket.socket,
    sessions: int | None,
    announce: Announce,
    options: RunOptions,
) -> Result:
    """Ctrl-C is how a service with no limit ends."""
    with suppress(*[KeyboardInterrupt] * (sessions is None)):
        announce(str(Address(*listener.getsockname()[:2])))
        service.run(listener, sessions)
    metrics = {"sessions": len(service.outcomes), "failed": service.outcomes.count(False)}
    requirements = parse_requirements(options.require, _SERVICE_METRICS)
    return Result(metrics=metrics, unmet=unmet(requirements, metrics))


def deal(
    *,
    listen: str = DEALER_ADDRESS,
    sessions: int | None = None,
    network: Network = _NETWORK,
    options: RunOptions = _OPTIONS,
    announce: Announce = lambda _: None,
) -> Result:
    """Supply randomness until `sessions` have ended. `announce` gets the address once it is up."""
    parse_requirements(options.require, _SERVICE_METRICS)
    endpoint = Connector("dealer", network)
    address = endpoint.address("--listen", listen)
    if options.dry_run:
        return _planned(_SERVICE_METRICS, listen=str(address))
    with endpoint.listen(address) as listener:
        from tllm.ops.mpc_infer.protocol.kernels import kernels_for
        from tllm.ops.mpc_infer.services.dealer import Dealer

        service = Dealer(endpoint, kernels_for(options))
        return _run_service(service, listener, sessions, announce, options)


def serve(
    model: File = DEFAULT_MODEL,
    *,
    listen: str = SERVER_ADDRESS,
    dealer: str = DEALER_ADDRESS,
    sessions: int | None = None,
    settings: ServeSettings = _SERVING,
    network: Network = _NETWORK,
    options: RunOptions = _OPTIONS,
    announce: Announce = lambda _: None,
) -> Result:
    """Serve `model` until `sessions` have ended. `announce` gets the address once it is up."""
    parse_requirements(options.require, _SERVICE_METRICS)
    endpoint = Connector("server", network)
    address, supplier = endpoint.address("--listen", listen), endpoint.address("--dealer", dealer)
    checkpoint = open_supported(model, options)
    calibration = stored_calibration(checkpoint, settings.calibration)
    if options.dry_run:
        plan = {"model": str(checkpoint.folder), "calibrated": calibration is not None}
        return _planned(_SERVICE_METRICS, listen=str(address), dealer=str(supplier), **plan)
    with endpoint.listen(address) as listener:
        from tllm.ops.mpc_infer.protocol.kernels import kernels_for
        from tllm.ops.mpc_infer.services.owner import prepare
        from tllm.ops.mpc_infer.services.server import Server

        owned, logits = prepare(checkpoint, settings, options, calibration), settings.release_logits
        service = Server(owned, endpoint, supplier, kernels_for(options), logits=logits)
        return _run_service(service, listener, sessions, announce, options)


def calibrate(
    model: File = DEFAULT_MODEL,
    out: File | None = None,
    *,
    corpus: File | None = None,
    margin: float = _SERVING.margin,
    force: bool = False,
    options: RunOptions = _OPTIONS,
) -> Result:
    """Measure a model's ranges, into `out` or else the cache, where `serve` finds them."""
    names = ("narrow_norms", "narrow_activations", "narrow_softmaxes", "prefix_tokens", "tokens")
    requirements, settings = (
        parse_requirements(options.require, names),
        ServeSettings(margin=margin),
    )
    file = (
        None
        if out is None
        else OutputFile(Path(out).expanduser().absolute(), force, is_calibration)
    )
    if file:
        file.check([corpus, model])
    with collecting_warnings() as warnings:
        documents = () if corpus is None else read_texts(corpus)
        checkpoint = open_supported(model, options)
        if options.dry_run:
            return _planned(names, model=str(checkpoint.folder), documents=len(documents))
        from tllm.ops.mpc_infer.program.choosing import choose_plan
        from tllm.ops.mpc_infer.services.owner import calibrated

        calibration, layout = calibrated(checkpoint, options, documents)
        plan = choose_plan(layout, calibration, settings)
        shares = [sum(narrow) / len(narrow) for narrow in plan.narrow().values()]
        metrics = dict(zip(names, [*shares, len(plan.prefix), calibration.tokens], strict=True))
        failures = unmet(requirements, metrics)
        if file is None and not failures:
            cache_calibration(checkpoint, calibration)
        output = file.publish(calibration.encode(), accepted=not failures) if file else None
    wide: dict[str, Any] = {
        name: [index for index, narrow in enumerate(chosen) if not narrow]
        for name, chosen in plan.narrow().items()
    }
    return Result(output, metrics, {"prefix": plan.prefix, "wide": wide}, warnings, failures)


def make_certificates(
    out: File, role: Role, *, days: int = 365, force: bool = False, options: RunOptions = _OPTIONS
) -> Result:
    """Write into the folder `out` ROLE.pem, which is secret, and ROLE.crt for the other roles."""
    from tllm.ops.mpc_infer.network.certificates import identity, is_own

    parse_requirements(options.require, ())
    check_choice("role", role, get_args(Role))
    if not 1 <= days <= 36500:
        raise InputError("--days must be from 1 to 36500.")
    folder = Path(out).expanduser().absolute()
    secret, public = (folder / f"{role}.{suffix}" for suffix in ("pem", "crt"))
    for path in (secret, public):
        OutputFile(path, force, is_own).check()
    if options.dry_run:
        return _planned((), out=str(folder))
    key, certificate = identity(role, days)
    replace_files({secret: key + certificate, public: certificate}, private=True)
    public.chmod(0o644)
    return Result(folder, details={"identity": str(secret), "certificate": str(public)})
