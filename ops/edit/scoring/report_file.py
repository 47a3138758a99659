"""The owner's report: every reply before and after. It lies beside the checkpoint, not in it."""

from pathlib import Path

from tllm.ops.core.storage.publishing import OutputFile

_FIRST_KEY = b'{"prompt": '
_SUFFIX = ".report.jsonl"


def report_file(out: Path) -> OutputFile:
    """It belongs to whichever checkpoint is at `out`, so a new one always replaces it."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            line = file.readline()
        # An edit that teaches nothing leaves it empty.
        return not line or (line.startswith(_FIRST_KEY) and b'"prefix_held": ' in line)

    return OutputFile(out.with_name(out.name + _SUFFIX), True, is_ours)
