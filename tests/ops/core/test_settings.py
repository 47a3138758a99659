"""Settings refuse what the flag of the same name would."""

import math
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tllm.ops.align import TrainSettings
from tllm.ops.align.noise import NoiseSettings
from tllm.ops.core.errors import InputError
from tllm.ops.dp_tune import PrivacySettings
from tllm.ops.edit import EditSettings
from tllm.ops.steer.reason import EndpointSettings


@pytest.mark.parametrize(
    ("make", "fields", "said"),
    [
        (EditSettings, {"steps": 2.5}, "--steps must be a valid integer.*it is 2.5"),
        (EditSettings, {"steps": 0}, "--steps must be greater than 0"),
        (EditSettings, {"clip": math.nan}, "--clip must be a finite number"),
        (EditSettings, {"method": "memmit"}, "--method 'memmit': Did you mean 'memit'"),
        (EditSettings, {"stpes": 3}, "'stpes' is no setting. Did you mean 'steps'"),
        (EditSettings, {"layers": [1, 2.5]}, "--layers must be a valid integer"),
        (EditSettings, {"system": "Hi", "chat": False}, "--system needs the chat template"),
        (EditSettings, {"steps": 0, "on_conflict": "x"}, "(?s)2 problems.*--steps.*--on-conflict"),
        (NoiseSettings, {"kinds": ["word", "clase"]}, "--kinds 'clase': Did you mean 'clause'"),
        (NoiseSettings, {"kinds": []}, "--kinds must have at least 1 item"),
        (PrivacySettings, {}, "--epsilon is needed"),
        (PrivacySettings, {"epsilon": 1, "lr": [1, math.inf]}, "--lr must be a finite number"),
        (EndpointSettings, {}, "--endpoint is needed"),
    ],
)
def test_a_wrong_value_is_refused_in_the_words_of_its_flag(make, fields, said):
    with pytest.raises(InputError, match=said):
        make(**fields)


@given(st.floats())
def test_a_share_takes_exactly_the_numbers_from_0_to_1(warmup):
    if 0 <= warmup <= 1:
        assert TrainSettings().replace(warmup=warmup).warmup == warmup
    else:
        with pytest.raises(InputError, match="--warmup"):
            TrainSettings().replace(warmup=warmup)


def test_settings_are_values():
    settings = EditSettings(layers=[3, 4], steps=5)
    assert settings.replace(steps=6) == EditSettings(layers=(3, 4), steps=6) != settings
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert len({settings, EditSettings(steps=5, layers=(3, 4))}) == 1
    with pytest.raises(ValueError, match="frozen"):
        settings.steps = 7
