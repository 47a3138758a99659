"""What `@operation` does around a function."""

import pytest
from pydantic import PositiveInt

from support import tllm
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import documented, operation, planned
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result


@operation("square", ["area"])
def square(side: PositiveInt, *, options: RunOptions = RunOptions(), force: bool = False) -> Result:
    """Square a number.

    Args:
        side: A length, of which the description
            takes two lines.

    Returns:
        Its square.
    """
    warn("It is only a square.")
    return planned(side=side) if options.dry_run else Result(metrics={"area": side**2})


def test_the_result_gets_the_warnings_and_the_failed_requirements():
    result = square(3, options=RunOptions(require=["area>5", "area>10"]))
    assert result.warnings == ["It is only a square."]
    assert result.unmet == ["area is 9; required > 10"]


def test_a_dry_run_fails_no_requirement():
    result = square(3, options=RunOptions(require=["area>10"], dry_run=True))
    assert (result.metrics, result.details) == ({"area": None}, {"dry_run": True, "side": 3})
    assert not result.unmet


def test_a_command_that_measures_even_in_a_dry_run_still_fails_its_requirements(tiny):
    noise = ["--sample-rate", 1, "--steps", 1, "--noise-multiplier", 1, "--require", "epsilon<0.1"]
    for line in (["inspect", tiny(), "--require", "parameters<1"], ["dp-tune", "account", *noise]):
        assert tllm(*line, "--dry-run").status == 3


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"side": 2.5}, "--side must be a valid integer"),
        ({"side": 0}, "--side must be greater than 0"),
        ({"side": 1, "options": {"seed": 1}}, r"`options` must be RunOptions\(...\)"),
        ({"side": 1, "options": RunOptions(require=["aria>1"])}, "Did you mean 'area'"),
    ],
)
def test_arguments_are_checked_first(arguments, said):
    with pytest.raises(InputError, match=said):
        square(**arguments)


def test_none_stands_for_default_settings():
    assert square(2, options=None).metrics == {"area": 4}


def test_the_docstring_gains_the_usual_arguments_and_keeps_the_rest():
    texts = documented(square)
    assert list(texts) == ["side", "options", "force"]
    assert texts["side"] == "A length, of which the description takes two lines."
    assert square.__doc__.endswith("Returns:\n    Its square.")
