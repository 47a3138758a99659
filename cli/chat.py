"""`tllm chat`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.options import ModelName, check_one_reader, resolve_model, resolve_path
from tllm.cli.output import printable, show_error, show_row
from tllm.ops.core.errors import InputError
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result, parse_requirements, unmet

METRICS = ("turns", "tokens")


def chat(
    run: Run,
    model: ModelName = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A second model, which replies beside the first.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    prompt: Annotated[
        list[str] | None, Option(help="Say this, and do not read stdin. Repeatable.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 is greedy decoding.")] = 0.0,
    top_p: Annotated[float, Option(min=1e-6, max=1, help="Nucleus sampling.")] = 1.0,
) -> Result | Streamed:
    """Talk to a model, or to two side by side. /reset starts afresh, and /exit or Ctrl-D ends.

    \b
    Example:
      tllm chat --model edited-model --against HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from tllm.ops.core.checkpoints.files import open_checkpoint

    requirements = parse_requirements(run.options.require, METRICS)
    check_one_reader(model=model, against=against)
    names = [resolve_model(model), *([resolve_path("--against", against)] if against else [])]
    checkpoints = [open_checkpoint(name, run.options.base) for name in names[:1]]
    checkpoints += map(open_checkpoint, names[1:])
    if "-" in (model, against) and not prompt:
        _read_the_terminal()

    from tllm.ops.generate.chat import ChatSession, check_chat, say_to_all

    for checkpoint in checkpoints:
        check_chat(checkpoint, system, run.options)
    if run.options.dry_run:
        plan = {"dry_run": True, "models": [str(found.folder) for found in checkpoints]}
        return Result(metrics=dict.fromkeys(METRICS), details=plan)
    sampling, turns = Sampling(max_new_tokens, temperature, top_p), 0
    conversations = [ChatSession(found, system, sampling, run.options) for found in checkpoints]
    typing = not prompt and sys.stdin.isatty()
    for text in filter(None, map(str.strip, prompt or (_typed() if typing else sys.stdin))):
        if text == "/exit":
            break
        if text == "/reset":
            for conversation in conversations:
                conversation.turns.clear()
            continue
        try:
            _show(
                text, say_to_all(conversations, text), names, as_json=run.as_json, echo=not typing
            )
            turns += 1
        except InputError as error:
            if not typing:
                raise
            show_error(str(error))  # one message that is too long should not end the chat
    metrics = {"turns": turns, "tokens": sum(found.tokens for found in conversations)}
    return Streamed(Result(metrics=metrics, unmet=unmet(requirements, metrics)))


def _read_the_terminal() -> None:
    """Standard input carried the upstream result, so messages must come from elsewhere."""
    try:
        sys.stdin = Path("/dev/tty").open()  # noqa: SIM115 - it is stdin from now on
    except OSError:
        raise InputError("'-' took stdin, and there is no terminal. Give --prompt.") from None


def _typed() -> Iterator[str]:
    log.info("Type a message. /reset starts afresh, and /exit or Ctrl-D ends.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return print(file=sys.stderr)
        yield line


def _show(
    text: str, replies: Iterable[list[str]], names: Sequence[str], *, as_json: bool, echo: bool
) -> None:
    if as_json:
        *_, last = replies
        show_row({"prompt": text} | dict(zip(("text", "against"), last, strict=False)))
        return
    from rich.console import Console
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    console = Console()
    if echo:
        console.print(Text(f"> {printable(text)}", style="bold"))
    with Live(console=console, auto_refresh=False) as live:
        for latest in replies:
            table = Table(box=None, expand=True, show_header=len(names) > 1, header_style="dim")
            for name in names:
                table.add_column(Text(printable(Path(name).name)), ratio=1, overflow="fold")
            table.add_row(*(Text(printable(reply.strip())) for reply in latest))
            live.update(table, refresh=True)
    console.print()
