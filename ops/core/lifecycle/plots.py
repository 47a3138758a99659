"""A command's --plot: one PNG, which says what wrote it."""

import io
from pathlib import Path
from typing import Any

from tllm.ops.core.errors import InputError, import_extra
from tllm.ops.core.lifecycle.outputs import output_file
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.publishing import OutputFile


def plot_file(place: Place, force: bool, writer: str, extra: str = "plots") -> OutputFile:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return writer.encode() in file.read(1024)

    import_extra("matplotlib", extra)
    if Path(place).suffix.lower() != ".png":
        raise InputError(f"--plot {place}: the picture is a PNG, so end its name with .png.")
    return output_file(place, (), is_ours, force=force, flag="--plot")


def png(figure: Any, writer: str) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", dpi=120, metadata={"Software": writer})
    return content.getvalue()
