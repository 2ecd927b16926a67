"""Cards and assemblers that are newer or older than the compiler."""

import math
import re

import numpy as np
import pytest

from numba_rnn._cuda.compiler import assembler, ptx
from numba_rnn._cuda.driver.cublas import Matrix
from numba_rnn._cuda.language import Kernel, cuda

pytest.importorskip("numba_cuda")
ARGUMENTS = (np.ones(3),)


def triple(x):
    x[cuda.threadIdx.x] *= 3


@pytest.mark.parametrize(("card", "target"), [((8, 6), (8, 6)), ((12, 0), (12, 0)), ((12, 9), (12, 0))])
def test_an_unknown_card_gets_the_machine_code_of_its_family(card, target):
    assert ptx.target_for(card) == target
    assert ptx.compile_image(Kernel(triple), ARGUMENTS, card).startswith(b"\x7fELF")


def test_an_unknown_family_gets_ptx_for_the_driver():
    image = ptx.compile_image(Kernel(triple), ARGUMENTS, (99, 0))
    assert b".entry triple" in image and image.endswith(b"\0")


def test_ptx_of_a_version_that_the_assembler_does_not_know():
    source = ptx.compile_ptx(Kernel(triple), ARGUMENTS, (8, 0))
    newer = re.sub(r"\.version (\d+)\.\d+", lambda found: f".version {int(found[1]) + 1}.0", source)
    assert newer != source and assembler.assemble(newer, (8, 0)).cubin.startswith(b"\x7fELF")


def test_other_faults_of_ptx_are_reported():
    with pytest.raises(RuntimeError, match="Assembling a kernel with -arch=sm_80 failed"):
        assembler.assemble(ptx.compile_ptx(Kernel(triple), ARGUMENTS, (8, 0)).replace("ret;", "rest;"), (8, 0))


@pytest.mark.parametrize("shape", [(1, 27), (27, 1), (1, 1), (3, 5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_cublas_is_given_a_pitch_that_it_accepts(shape, transposed):
    values = np.arange(math.prod(shape), dtype="float32")
    array = values.reshape(shape[::-1]).T if transposed else values.reshape(shape)
    matrix = Matrix.of(array)
    assert matrix.pitch >= shape[not matrix.transposed]
    strides = (4, 4 * matrix.pitch) if matrix.transposed else (4 * matrix.pitch, 4)
    assert np.array_equal(np.lib.stride_tricks.as_strided(array, strides=strides), array)
