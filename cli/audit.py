"""`tllm audit`."""

from tllm.cli.shared.command import Command, Invocation, Purpose, Streamed
from tllm.ops.core.results import Result


def _audit(shell: Invocation) -> Result | Streamed:
    result = shell.call()
    return Streamed(result, result.details["card"]) if "card" in result.details else result


COMMANDS = [
    Command(
        "audit",
        "tllm.ops.audit:audit",
        summary="Measure every earlier step's claims again, and name the step that broke any.",
        example="tllm audit --model m3 --with forget=forget.jsonl --with watermark=owner.key",
        main="model with lineage endpoint quantize html",
        purpose=Purpose.CHECK,
        run=_audit,
        uses_model=lambda flags: "endpoint" not in flags,
    )
]
