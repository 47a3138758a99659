"""`tllm mpc-infer` and its roles."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Chat, Force, ModelName, check_one_reader, resolve_model
from tllm.cli.output import show_row, show_text
from tllm.ops import mpc_infer as ops
from tllm.ops.core.errors import InputError
from tllm.ops.core.results import Result
from tllm.ops.core.storage.text_files import read_text
from tllm.ops.mpc_infer import Network, QuerySettings, ServeSettings
from tllm.ops.mpc_infer.settings import DEALER_ADDRESS, SERVER_ADDRESS, Protocol, Role

_SERVING, _ASKING, _NETWORK = ServeSettings(), QuerySettings(), Network()

Prompt = Annotated[str | None, Option(help="The prompt.")]
PromptFile = Annotated[
    str | None,
    Option(metavar="FILE", help="The prompt, from a file or -. Other users cannot see it in ps."),
]
System = Annotated[str | None, Option(help="A system message.")]
MaxNewTokens = Annotated[int, Option(help="The longest answer.")]
PadAnswer = Annotated[
    bool, Option("--pad-answer", help="Always run --max-new-tokens, to hide the answer's length.")
]
Score = Annotated[
    bool, Option("--score", help="Give the prompt's perplexity, from logits, and no answer.")
]
ProtocolName = Annotated[Protocol, Option(help="SOAL's narrow ranges, or wide ones everywhere.")]
CalibrationFile = Annotated[
    Path | None, Option(help="From `mpc-infer calibrate`. Default: made and cached when needed.")
]
Margin = Annotated[float, Option(help="Room for values this many times the calibrated ones.")]
Exact = Annotated[
    bool, Option("--exact", help="Round exactly, so that results repeat. It is much slower.")
]
Identity = Annotated[
    Path | None,
    Option(help="This role's .pem, for mutual TLS. The .crt files beside it are trusted."),
]
Timeout = Annotated[float, Option(help="Seconds to wait for a silent peer.")]
Listen = Annotated[
    str, Option(metavar="HOST:PORT", help="Where to listen. Port 0 is any free one.")
]
DealerAddress = Annotated[str, Option(metavar="HOST:PORT", help="Where the dealer listens.")]
Sessions = Annotated[int | None, Option(min=1, help="End after this many. Default: at Ctrl-C.")]


def _prompt(text: str | None, file: str | None) -> str:
    if (text is None) == (file is None):
        raise InputError("Give either --prompt TEXT or --prompt-file FILE.")
    if file is None:
        return text or ""
    return read_text(file).rstrip("\n")


def _announce(run: Run, address: str) -> None:
    if run.as_json:
        show_row({"listening": address})
    else:
        show_text(f"Listening on {address}.")


def mpc_infer(
    run: Run,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    model: ModelName = None,
    chat: Chat = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = _ASKING.max_new_tokens,
    pad_answer: PadAnswer = False,
    score: Score = False,
    protocol: ProtocolName = _SERVING.protocol,
    calibration: CalibrationFile = None,
    margin: Margin = _SERVING.margin,
    exact: Exact = False,
    timeout: Timeout = _NETWORK.timeout,
) -> Result:
    """Complete a prompt privately: the owner never sees it, nor the client the weights.

    With no subcommand, the dealer, the server and the client all run here, for trying it out.

    \b
    Example:
      tllm mpc-infer --model openai-community/gpt2 --prompt "The capital of France is"
    """
    check_one_reader(model=model, prompt_file=prompt_file)
    settings = QuerySettings(
        max_new_tokens=max_new_tokens, chat=chat, system=system, pad_answer=pad_answer, score=score
    )
    return ops.infer_locally(
        _prompt(prompt, prompt_file),
        serving=ServeSettings(
            protocol=protocol, calibration=calibration, margin=margin, exact=exact
        ),
        settings=settings,
        model=resolve_model(model),
        timeout=timeout,
        options=run.options,
    )


def calibrate(
    run: Run,
    model: ModelName = None,
    corpus: Annotated[
        str | None, Option(metavar="DATA", help="Text like your clients', beside the model's own.")
    ] = None,
    margin: Margin = _SERVING.margin,
    out: Annotated[
        Path | None, Option(help="The file to write. Default: the cache, where `serve` looks.")
    ] = None,
    force: Force = False,
) -> Result:
    """Find the outlier prefix and each layer's ranges.

    \b
    Example:
      tllm mpc-infer calibrate --model my-model --corpus typical.txt --out ranges.json
    """
    check_one_reader(model=model, corpus=corpus)
    return ops.calibrate(
        resolve_model(model), out, corpus=corpus, margin=margin, force=force, options=run.options
    )


def dealer(
    run: Run,
    listen: Listen = DEALER_ADDRESS,
    identity: Identity = None,
    timeout: Timeout = _NETWORK.timeout,
    sessions: Sessions = None,
) -> Result:
    """Supply servers and clients with randomness. It must collude with neither.

    \b
    Example:
      tllm mpc-infer dealer --listen 0.0.0.0:7461 --identity keys/dealer.pem
    """
    return ops.deal(
        listen=listen,
        sessions=sessions,
        network=Network(identity=identity, timeout=timeout),
        options=run.options,
        announce=lambda address: _announce(run, address),
    )


def serve(
    run: Run,
    model: ModelName = None,
    listen: Listen = SERVER_ADDRESS,
    dealer: DealerAddress = DEALER_ADDRESS,
    identity: Identity = None,
    protocol: ProtocolName = _SERVING.protocol,
    calibration: CalibrationFile = None,
    margin: Margin = _SERVING.margin,
    exact: Exact = False,
    release_logits: Annotated[
        bool, Option("--release-logits", help="Allow --score. Logits tell much about the weights.")
    ] = False,
    timeout: Timeout = _NETWORK.timeout,
    sessions: Sessions = None,
) -> Result:
    """Serve a model to clients, without seeing their prompts.

    \b
    Example:
      tllm mpc-infer serve --model my-model --listen 0.0.0.0:7462 \\
        --dealer dealer.example:7461 --identity keys/server.pem
    """
    settings = ServeSettings(
        protocol=protocol,
        calibration=calibration,
        margin=margin,
        exact=exact,
        release_logits=release_logits,
    )
    return ops.serve(
        resolve_model(model),
        listen=listen,
        dealer=dealer,
        sessions=sessions,
        settings=settings,
        network=Network(identity=identity, timeout=timeout),
        options=run.options,
        announce=lambda address: _announce(run, address),
    )


def query(
    run: Run,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="Where the server listens.")
    ] = SERVER_ADDRESS,
    dealer: DealerAddress = DEALER_ADDRESS,
    identity: Identity = None,
    chat: Chat = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = _ASKING.max_new_tokens,
    pad_answer: PadAnswer = False,
    score: Score = False,
    timeout: Timeout = _NETWORK.timeout,
) -> Result:
    """Ask a server, which never sees the prompt or the answer. It needs no model files.

    \b
    Example:
      tllm mpc-infer query --prompt "Is this mole a worry?" --server model.example:7462 \\
        --dealer dealer.example:7461 --identity keys/client.pem
    """
    settings = QuerySettings(
        max_new_tokens=max_new_tokens, chat=chat, system=system, pad_answer=pad_answer, score=score
    )
    return ops.query(
        _prompt(prompt, prompt_file),
        server=server,
        dealer=dealer,
        settings=settings,
        network=Network(identity=identity, timeout=timeout),
        options=run.options,
    )


def certificates(
    run: Run,
    role: Annotated[Role, Option(help="The role that this machine plays.")],
    out: Annotated[Path, Option(help="The folder for ROLE.pem and ROLE.crt.")] = Path("mpc-keys"),
    days: Annotated[int, Option(help="How long it is valid.")] = 365,
    force: Force = False,
) -> Result:
    """Make one role's TLS identity, on its own machine.

    Keep ROLE.pem secret. Send ROLE.crt to the other two, who put it beside their own identity.

    \b
    Example:
      tllm mpc-infer certificates --role server --out keys
    """
    return ops.make_certificates(out, role, days=days, force=force, options=run.options)
