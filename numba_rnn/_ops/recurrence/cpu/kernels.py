"""The CPU's time loop for a user's step. The step runs on a tile with a column for each unit, and so vectorises."""

import functools
import types as python_types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ...._cpu.jit import array, compile_kernel, ordered_helper
from ...._cpu.primitives import copy_row, prefetch_row, stack_array
from ...._cpu.products import add_product
from ...._steps import source
from ...._steps.on_cpu import FUNCTIONS
from ...._steps.units import REMEMBERED_STEPS, derive

WIDTH = 128  # units of a tile: in float32, as much of a row as `prefetch_row` asks for
ROWS = 8  # the most sequences of a task
AHEAD = 2  # steps at which the cache is warmed

advance: Any = None  # each kernel has its own, in a copy of these globals: numba cannot cache a closure over one


@functools.lru_cache(REMEMBERED_STEPS)
def loop_kernel(
    text: str, backward: bool, acc_dtype: str, writes_d_r: bool, arrays_of_x: int, shown: int
) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type
    derived = derive(text)
    states, inputs, gate_count, constant_count = derived.counts
    reads = inputs + (len(derived.saved) + 1 + shown) * backward
    writes = inputs + gate_count * writes_d_r if backward else 1 + len(derived.saved) + shown
    sum_count = constant_count * backward
    uses_x = not backward or derived.backward_reads_x
    sizes = dict(state=states, given=reads, gates=gate_count, constants=constant_count, results=writes + sum_count)
    *starts, fields = np.cumsum([0, *sizes.values()]).tolist()
    _, first_given, first_gate, first_constant, first_result = starts
    first_rows = dict(zip(sizes, starts, strict=True))
    lines = source.cell_lines(derived, backward, lambda name, j: f"tile[{first_rows[name] + j}, i]", writes_d_r, shown)
    step = ordered_helper(source.defined_step("tile, i", lines, FUNCTIONS | dict(real=real)))

    def cell_loop(
        first: int, end: int, spans: Any, order: Any, rows: int, direction: int, size: int, panels: Any,
        given: Any, constants: Any, results: Any, state: Any, sums: Any, all_operands: Any, all_products: Any,
    ) -> None:  # fmt: skip
        """A task is `size` units of `rows` sequences. `order` lists them longest first, so that the running ones lead.

        `given` and `results` are tuples of (fields, batch, time, hidden); x has no fields if the step does not use it.
        `state` is (states, seqs, hidden), and is updated in place. `panels` is the weight, or backward its transpose:
        (heads, panels, depth, columns).
        Each task is given its scratch, since a kernel that allocates must count references to every view.
        """
        hidden = state.shape[2]
        heads = (hidden + size - 1) // size
        _, panel_count, depth, panel = panels.shape
        tile = stack_array(fields, WIDTH, real)
        for task in range(first, end):
            operands = all_operands[task]
            products = all_products[task]
            head = task % heads
            low = head * size
            high = min(low + size, hidden)
            mine = order[task // heads * rows :][:rows]
            running = len(mine)
            for step in range(spans[mine[0], 2] + backward):
                if gate_count and (step or not backward):
                    if not backward:
                        for i in range(running):
                            copy_row(operands[i], state[0, mine[i], low:high])
                    for i in range(running):
                        for column in range(panel_count * panel):  # numba's slice assignment does not vectorise
                            products[i, column] = 0
                    for j in range(panel_count):
                        add_product(products[:, j * panel :], operands, panels[head, j], running, panel, depth)
                    for i in range(running if backward else 0):
                        carried = state[0, mine[i], low:high]
                        for unit in range(size):
                            carried[unit] += products[i, unit]
                while running and spans[mine[running - 1], 2] == step:
                    running -= 1

                for i in range(running):
                    sequence = mine[i]
                    row = spans[sequence, 0]
                    time = spans[sequence, 1] + direction * step
                    for left in range(low, high, WIDTH):
                        right = min(left + WIDTH, high)
                        count = right - left
                        for j in range(states):
                            copy_row(tile[j], state[j, sequence, left:right])
                        field = first_given + (0 if uses_x else inputs)
                        for each in given:
                            for j in range(len(each)):
                                prefetch_row(each[j, row, time, left:right], AHEAD * direction * each.strides[2])
                                copy_row(tile[field], each[j, row, time, left:right])
                                field += 1
                        for j in range(0 if backward else gate_count):
                            copy_row(tile[first_gate + j], products[i, j * size + left - low :][:count])
                        for j in range(constant_count):
                            copy_row(tile[first_constant + j], constants[j, left:right])

                        for unit in range(count):
                            advance(tile, unit)

                        for j in range(states):
                            copy_row(state[j, sequence, left:right], tile[j, :count])
                        field = first_result
                        for each in results:
                            for j in range(len(each)):
                                prefetch_row(each[j, row, time, left:right], AHEAD * direction * each.strides[2])
                                copy_row(each[j, row, time, left:right], tile[field, :count])
                                field += 1
                        for j in range(gate_count if backward else 0):
                            copy_row(operands[i, j * size + left - low :], tile[first_gate + j, :count])
                        for j in range(sum_count):
                            totals = sums[j, sequence, left:right]
                            for unit in range(count):
                                totals[unit] += tile[first_result + writes + j, unit]

    kernel = python_types.FunctionType(
        cell_loop.__code__, globals() | dict(advance=step), closure=cell_loop.__closure__
    )
    settings = array("int64", 2), array("int64", 1), types.int64, types.int64, types.int64, array(acc_dtype, 4)
    sources = types.UniTuple(array(acc_dtype, 4), arrays_of_x + (2 + shown) * backward), array(acc_dtype, 2)
    results = types.UniTuple(array(acc_dtype, 4, writable=True), arrays_of_x + 1 if backward else 2 + shown)
    dense = [types.Array(getattr(types, dtype), 3, "C") for dtype in (acc_dtype, "float64", acc_dtype, acc_dtype)]
    return compile_kernel(kernel, (acc_dtype, backward), *settings, *sources, results, *dense)
