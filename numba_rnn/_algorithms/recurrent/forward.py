"""The recurrence on a GPU, one step at a time. For one token it reads and writes each state once, at memory's speed."""

import numpy as np

from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device, Kernel, cuda, device_function, unrolled
from ..._cuda.language.activations import sigmoid
from ..._cuda.language.primitives import load_run, unpack
from ..._cuda.tiles.chunks import whole_sequence
from ..._cuda.tiles.indices import ceil_div, div32
from ..chunked.problem import Problem, Rule
from .patches import SIDE, WARPS, Layout, Place, Steps, patches_of


@device_function
def load_skip(values: Array, skip: Array, place: Place, size: int) -> None:
    unpack(values, load_run(skip, (place.head, place.value), axis=1, count=size - place.value, size=SIDE))


@device_function
def place_of(steps: Steps, sequences: Sequences, own: tuple[int, ...]) -> Place:
    sequence, head, strip, key_lane, value = own
    key_head = div32(head, div32(steps.v.shape[2], steps.k.shape[2]))
    return Place(whole_sequence(sequences, sequence), head, key_head, strip, key_lane, value)


def forward_kernel(layout: Layout) -> Kernel:
    patches = patches_of(layout)
    real = np.dtype(layout.acc_dtype).type
    keys = layout.keys

    def matrix_steps(steps: Steps, z: Array, start: Array, out: Array, finish: Array, sequences: Sequences) -> None:
        """A warp owns a strip of one head's state through one sequence. `finish` may be `start`."""
        _, _, heads, size = out.shape
        place = place_of(steps, sequences, patches.own(heads, size))
        if place.whole.sequence >= sequences.seqs:
            return
        h = cuda.local.array((keys, SIDE), real)
        q = cuda.local.array(keys, real)
        k = cuda.local.array(keys, real)
        decays = cuda.local.array(keys, real)
        errors = cuda.local.array(SIDE, real)
        found = cuda.local.array(SIDE, real)
        skip = cuda.local.array(SIDE, real)
        gates = cuda.local.array(SIDE, real)
        patches.load_state(h, start, place)
        load_skip(skip, steps.skip, place, size)
        for step in range(place.whole.steps):
            patches.load_values(errors, steps.v, place, step)
            patches.load_values(gates, z, place, step)
            strength = patches.load_gates(decays, steps, place, step)
            patches.load_keys(k, steps.k, place, step)
            patches.load_keys(q, steps.q, place, step)
            for j in unrolled(SIDE):
                found[j] = skip[j] * errors[j]
            patches.predict(errors, h, decays, k)  # h *= decay, and under the delta rule, errors = v - k @ h
            patches.write(h, k, errors, strength)  # h += strength * outer(k, errors)
            for j in unrolled(SIDE):
                read = real(0)
                for i in unrolled(keys):
                    read += q[i] * h[i, j]
                found[j] += real(steps.scale) * patches.over_keys(read)
                if z is not None:
                    found[j] *= gates[j] * sigmoid(gates[j])
            patches.store_values(out, place, step, found)
        patches.store_state(finish, place, h)

    return Kernel(matrix_steps, max_warps=WARPS)


def forward(
    device: Device, rule: Rule, problem: Problem, sequences: Sequences, out: Array, final_state: Array, acc_dtype: str
) -> None:
    layout = Layout.of(device, rule, problem, acc_dtype, [final_state], out)
    warps = sequences.seqs * out.shape[2] * ceil_div(out.shape[3], layout.strip)
    start, finish = (layout.view(device, state) for state in (problem.start, final_state))
    arguments = Steps.of(problem), problem.z, start, out, finish, sequences
    device.launch(forward_kernel, layout, ceil_div(warps, WARPS), WARPS, *arguments)
