"""What `dp-tune` has read and checked, for the code that trains."""

from dataclasses import dataclass

from tllm.ops.dp_tune.budget.allowance import Allowance
from tllm.ops.dp_tune.budget.ledger import Ledger
from tllm.ops.dp_tune.data import Unit
from tllm.ops.dp_tune.settings import PrivacySettings, Task


@dataclass(frozen=True, kw_only=True)
class PrivateInputs:
    """Checked inputs, beside those that every training command has."""

    units: list[Unit]
    task: Task
    labels: list[str]
    public: list[Unit]
    proxy: list[Unit]
    settings: PrivacySettings
    ledger: Ledger
    allowance: Allowance
