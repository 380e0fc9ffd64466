"""Files reach the GPU, and pages come back from it, through a staging buffer far smaller than they are."""

from contextlib import closing

import numpy as np
import pytest

from hotset.backends.gpu.staging import StagingBuffer
from hotset.host.errors import HotsetError
from hotset.weights.formats import FORMATS
from hotset.weights.tensor import Tensor
from support.gpus import open_device

MATRIX = 4 * 10 * 32  # bytes


@pytest.fixture
def device(kind):
    with closing(open_device(kind)[1]) as device:
        yield device


@pytest.fixture
def stack(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(np.random.default_rng(0).bytes(100 + 40 * MATRIX))
    return Tensor("stack", (40, 10, 32), FORMATS["F32"], path, 100)


@pytest.mark.parametrize("lane", [500, MATRIX, 5000])
def test_each_matrix_lands_at_its_address_and_nowhere_else(device, stack, lane):
    chosen, stride = [*range(3, 20), 30, 31, 0, 39, 38], MATRIX + 64
    base = device.allocate(40 * stride)
    StagingBuffer(device, 8 * lane).load((stack.matrix(index), base + (39 - index) * stride) for index in chosen)
    got, expected = np.empty((40, stride), np.uint8), np.zeros((40, stride), np.uint8)
    device.download(got, base)
    expected[chosen, :MATRIX] = stack.read().reshape(40, MATRIX)[chosen]
    np.testing.assert_array_equal(got[::-1], expected)


def test_a_file_that_ends_too_soon_is_named(device, stack):
    stack.path.write_bytes(stack.path.read_bytes()[: 20 * MATRIX])
    with pytest.raises(HotsetError, match="weights: the file ends inside stack"):
        StagingBuffer(device, 8000).load([(stack, device.allocate(stack.nbytes))])


@pytest.mark.parametrize("lane", [500, 5000])
def test_sent_arrays_come_back_as_whole_copies_of_their_own(device, stack, lane):
    data, base = stack.read().reshape(40, MATRIX), device.allocate(stack.nbytes)
    staging_buffer, order = StagingBuffer(device, 8 * lane), np.random.default_rng(0).permutation(40).tolist()
    staging_buffer.send([base + index * MATRIX for index in range(40)], list(data))
    copies = staging_buffer.fetch([base + index * MATRIX for index in order], MATRIX)
    staging_buffer.memory.array[:] = 0
    np.testing.assert_array_equal(copies, data[order])
