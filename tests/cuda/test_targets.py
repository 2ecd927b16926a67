"""Cards and assemblers that are newer or older than the compiler."""

import re

import numpy as np
import pytest

from numba_rnn._cuda.compiler import assembler, ptx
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
