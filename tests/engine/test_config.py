import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset import HotsetError
from hotset.engine.config import Config, Sampling, recommended_sampling, split_options

GIB = 1 << 30


@pytest.mark.parametrize(
    ("written", "count"),
    [
        ("12G", 12 * GIB),
        ("12GB", 12 * GIB),
        ("3888MiB", 3888 << 20),
        ("1.5g", 3 * GIB // 2),
        (" 2 Gi ", 2 * GIB),
        (".5k", 512),
        ("0", 0),
        ("100B", 100),
        (4096, 4096),
        (np.int64(7), 7),
        (1.5 * GIB, 3 * GIB // 2),
    ],
)
def test_sizes_are_in_powers_of_1024(written, count):
    assert Config().updated({"vram": written}).vram == count


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("vram", value) for value in ("", "G", "-1G", "12X", "1,5G", "nan", -1, 0.5, math.inf, math.nan, True)),
        *(("temperature", value) for value in (-0.1, math.nan, math.inf, "warm", [1], 10**400)),
        *(("logit_bias", value) for value in ({1: math.nan}, {1: math.inf}, {-1: 1}, {"a": 1}, [3], "12", 5)),
        *(("ctx", value) for value in (0, 1.5, "4k0", True)),
        ("device", "gpu"),
        ("device", "cuda:-1"),
        ("spec", "eagle"),
        ("spec_window", 9),
        ("spec_min_p", 1.5),
        ("pcie_frac", 1.01),
        ("pool_workers", -1),
        ("isa", "sse2"),
        ("deterministic", "no"),
        ("chat_template", "no-such-file.jinja"),
        ("top_p", 2),
        ("repeat_penalty", 0),
        ("max_tokens", -1),
        ("seed", 2**64),
        ("stop", [1]),
        ("stop", ["x"] * 65),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(HotsetError, match=f"^{name} cannot be .*: give "):
        split_options({name: value})


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(HotsetError, match=r"no option temprature.*Did you mean temperature"):
        split_options({"temprature": 1})


def test_biases_are_read_from_json_and_from_flags():
    for written in ({"5": -2, 7: -math.inf}, ["5=-2", "7=-inf"]):
        assert Sampling().updated({"logit_bias": written}).logit_bias == {5: -2, 7: -1e30}


def test_a_bad_recommendation_in_the_file_is_skipped(caplog):
    sampling = recommended_sampling({"general.sampling.temp": 0.25, "general.sampling.top_p": 7.0})
    assert (sampling.temperature, sampling.top_p) == (0.25, Sampling().top_p)
    assert "general.sampling.top_p" in caplog.text


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789.-=eGiB \0", max_size=6)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(scalars | st.lists(scalars, max_size=2) | st.dictionaries(scalars, scalars, max_size=2))
def test_any_value_is_refused_or_parsed_for_good(value):
    for settings_class in (Config, Sampling):
        for name in settings_class.options():
            try:
                parsed = settings_class().updated({name: value})
            except HotsetError:
                continue
            assert settings_class().updated(vars(parsed)) == parsed


@pytest.mark.parametrize(("text", "warned"), [("8192", True), ("8192K", False), ("0", False), ("8000000000", False)])
def test_a_small_size_with_no_unit_gets_a_warning(text, warned, caplog):
    Config().updated({"prefix_cache": text})
    assert ("prefix_cache 8192 means 8192 bytes" in caplog.text) is warned
    assert bool(caplog.text) is warned
