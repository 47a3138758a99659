"""What the trials share: finished runs are kept, and an effect has a 95% interval."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from scipy.stats import t

from inputs import Row, write
from tables import record
from tllm.ops.core.uncertainty import Estimate, mean_of

SMALL = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Leads = Iterable[float] | Estimate


def interval(values: Leads) -> tuple[float, float, float]:
    """The mean, and Student's 95% interval for it."""
    mean = values if isinstance(values, Estimate) else mean_of(list(map(float, values)))
    half = float(t.ppf(0.975, mean.n - 1)) * mean.standard_error if mean.standard_error else 0
    return mean.value, mean.value - half, mean.value + half


def cell(values: Iterable[float], digits: int = 3) -> str:
    """The mean and its standard error."""
    mean = mean_of(list(map(float, values)))
    return f"{mean.value:.{digits}f} ± {mean.standard_error:.{digits}f}"


class Trial:
    """Run as `python -m trials.NAME DATA FOLDER`."""

    def __init__(self) -> None:
        transformers.logging.disable_progress_bar()
        self.name = Path(sys.argv[0]).stem
        self.data, self.folder = Path(sys.argv[1]), Path(sys.argv[2]).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def rows(self, name: str, rows: Iterable[Row]) -> Path:
        write(path := self.folder / f"{name}.jsonl", rows)
        return path

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def tllm(self, name: str, *arguments: object, out: bool = True) -> Row:
        """The command's result. Its output is `name` in the trial's folder."""
        command = [sys.executable, "-m", "tllm.cli", *map(str, arguments)]
        command += ["--out", str(self.folder / name), "--force"] * out
        found: Row = self.once(
            f"{name}.result", lambda: json.loads(subprocess.check_output(command))
        )
        return found

    def report(
        self,
        rows: list[dict[str, str]],
        leads: Mapping[str, Leads],
        seeds: Sequence[int] = (0,),
    ) -> None:
        """`leads` are the paper's method over a baseline, signed so that more is better.

        The first is the one by which the trial is judged.
        """
        effects = {name: interval(values) for name, values in leads.items()}
        record(f"trial-{self.name}", f"trial-{self.name}", rows, seeds, effects=effects)
        print(effects)
