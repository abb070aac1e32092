"""The emulator catches the mistakes that it is trusted to catch."""

import numpy as np
import pytest

from jaxdense._primitive import modules

from ..support import require

REVERSED = np.arange(256).reshape(64, 4)[::-1].ravel()


@pytest.fixture
def reverse():
    require(modules.load("_cuda_emulated"), "the emulator")
    return modules.load("_cuda_emulated").reverse


@pytest.mark.parametrize("mistake", ["missing barrier", "missing wait", "unwritten read"])
def test_a_race_or_an_unwritten_read_gives_nan(reverse, mistake):
    assert np.isnan(reverse(mistake)).any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("misaligned load", "misaligned address"),
        ("early return", "part of a block"),
        ("partial shuffle", "part of a warp"),
        ("shared overrun", "past the end"),
        ("no blocks", "number of blocks"),
        ("too many threads", "number of threads"),
        ("too much shared memory", "too much shared memory"),
    ],
)
def test_a_fault_is_an_error_and_the_next_launch_works(reverse, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        reverse(mistake)
    np.testing.assert_array_equal(reverse("none"), REVERSED)
