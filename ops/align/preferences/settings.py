"""What a user can set about fitting preferences."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tllm.ops.core.settings import Names, Settings

Method = Literal["likelihood", "moments", "independent"]


class PreferenceSettings(Settings):
    """How preferences are estimated."""

    method: Method = "likelihood"
    """Two estimators of the correlated probit, or one with no correlation."""
    rank: PositiveInt | None = None
    """Limit the covariance to this many factors, for scarce data."""
    bootstrap: NonNegativeInt | None = None
    """Resamples for the intervals. Default: 100, if that is quick."""
    items: Names = ()
    """A score table's columns. Default: all with numbers."""
    baselines: bool = True
    """Measure the baselines beside it."""
