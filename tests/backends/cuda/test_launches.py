"""A kernel's arguments are bound by name, and checked against the signature in its source."""

import struct

import pytest

from hotset.backends.cuda.sources import SOURCES, kernel
from hotset.backends.gpu.launch import Kind

EMBED = kernel("embed", FORMAT="F32")
ARGUMENTS = {"scale": 0.5, "width": 64, "target": 3 << 40, "tokens": 2 << 40, "table": 1 << 40}


def test_the_signature_is_that_of_the_source():
    assert list(EMBED.signature.parameters.items()) == [
        ("table", Kind.POINTER),
        ("tokens", Kind.POINTER),
        ("target", Kind.POINTER),
        ("width", Kind.INT),
        ("scale", Kind.FLOAT),
    ]


def test_every_kernel_has_a_signature():
    assert all(kernel(path.stem).signature.parameters for path in SOURCES.glob("*.cu"))


def test_arguments_are_put_in_the_order_of_the_signature():
    assert EMBED.launch((2,), 64, **ARGUMENTS).arguments == (1 << 40, 2 << 40, 3 << 40, 64, 0.5)
    assert kernel("stamp").launch((1,), 32, time=8).arguments == (8,)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("width", {}, r"embed: missing arguments \['width'\], unknown arguments \[\]"),
        (None, {"height": 1}, r"missing arguments \[\], unknown arguments \['height'\]"),
        ("width", {"height": 1}, r"missing arguments \['width'\], unknown arguments \['height'\]"),
        (None, {"scale": 1}, "`scale` is of kind FLOAT, and was given 1"),
        (None, {"width": 64.0}, "`width` is of kind INT"),
        (None, {"table": True}, "`table` is of kind POINTER"),
        (None, {"table": None}, "`table` is of kind POINTER"),
    ],
)
def test_a_wrong_argument_is_refused(dropped, added, message):
    EMBED.launch((1,), 64, **ARGUMENTS)
    arguments = {name: value for name, value in ARGUMENTS.items() if name != dropped} | added
    with pytest.raises(TypeError, match=message):
        EMBED.launch((1,), 64, **arguments)


@pytest.mark.parametrize("wrong", [{"width": 1 << 40}, {"table": -1}])
def test_a_value_that_does_not_fit_its_parameter_is_never_sent(wrong):
    launch = EMBED.launch((1,), 64, **ARGUMENTS | wrong)
    with pytest.raises(struct.error):
        EMBED.signature.cells.pack(*launch.arguments)
