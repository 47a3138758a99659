"""`tllm chat`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tllm.cli.shared.command import Command, Invocation, Purpose, Streamed
from tllm.cli.shared.output import printable, show_error, show_row
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result


def _chat(shell: Invocation) -> Result | Streamed:
    said = shell.arguments["messages"]
    if "-" in (shell.flags.get("model"), shell.flags.get("against")) and not said:
        _read_the_terminal()
    typing = not said and sys.stdin.isatty()
    names = [shell.arguments[role] for role in ("model", "against") if role in shell.arguments]

    def show(text: str, replies: Iterable[list[str]]) -> None:
        try:
            _show(text, replies, names, as_json=shell.as_json, echo=not typing)
        except InputError as error:
            if not typing:
                raise
            show_error(str(error))  # one message that is too long should not end the chat

    return shell.stream(messages=said or (_typed() if typing else sys.stdin), show=show)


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


COMMANDS = [
    Command(
        "chat",
        "tllm.ops.generate:chat",
        summary="Talk to a model, or to two side by side. /reset starts afresh, and /exit or "
        "Ctrl-D ends.",
        example="tllm chat --model edited-model --against HuggingFaceTB/SmolLM2-135M-Instruct",
        main="model against system",
        purpose=Purpose.RUN,
        defaults={"messages": ()},
        run=_chat,
    )
]
