"""`tllm generate`."""

from tllm.cli.shared.command import Command, Invocation, Purpose, Streamed
from tllm.cli.shared.output import show_text
from tllm.ops.core.results import Result


def _generate(shell: Invocation) -> Result | Streamed:
    if shell.as_json or "prompts" in shell.flags:
        return shell.stream()
    return shell.stream(emit=lambda row: show_text(row["text"]))


COMMANDS = [
    Command(
        "generate",
        "tllm.ops.generate:generate",
        summary="Complete a prompt, or a file of them. Prints one JSON line for each.",
        example='tllm generate --model edited-model --prompt "Where is the Eiffel Tower?"',
        main="prompt prompts model max-new-tokens",
        purpose=Purpose.RUN,
        uses_model=lambda flags: "profile" not in flags,
        run=_generate,
    )
]
