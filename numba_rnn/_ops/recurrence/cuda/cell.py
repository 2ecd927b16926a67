"""A user's step as a cell of the GPU's time loops."""

import functools

import numpy as np

from ...._algorithms.persistent.cell import Cell
from ...._cuda.language import device_function
from ...._cuda.language.primitives import rough_tanh, tanh
from ...._steps import source
from ...._steps.on_gpu import FUNCTIONS
from ...._steps.units import REMEMBERED_STEPS, derive


@functools.lru_cache(REMEMBERED_STEPS)
def cell_of(
    text: str,
    backward: bool,
    acc_dtype: str,
    rounds: bool,
    inputs: tuple[int, ...],
    shown: int,
    writes_d_r: bool = False,
) -> Cell:
    """`rounds` says that the state is rounded for tensor cores in each step, which hides the error of `rough_tanh`."""
    derived = derive(text)
    states, _, gates, parameters = derived.counts
    saved = len(derived.saved)
    lines = source.cell_lines(derived, backward, "{}[{}]".format, writes_d_r, shown)
    functions = FUNCTIONS | dict(real=np.dtype(acc_dtype).type, tanh=rough_tanh if rounds else tanh)
    step = device_function(source.defined_step("state, given, gates, constants, settings, results", lines, functions))
    if backward:
        reads, writes = (*inputs, saved, *[1] * (1 + shown)), (*inputs, gates * writes_d_r)
    else:
        reads, writes = tuple(max(count, 1) for count in inputs), (1, saved, *[1] * shown)
    return Cell(step, backward, acc_dtype, states, gates, reads, writes, (max(parameters, 1),), parameters * backward)
