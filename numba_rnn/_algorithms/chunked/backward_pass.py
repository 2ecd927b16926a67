"""The host's side of the way back. Forward keeps no chunk's state, so this makes them again, in *rounds* of heads.

walk forward   each chunk's state S, and under the delta rule its new values
walk back      each chunk's d_S, and the values' gradient
each chunk     from those, the gradients of q, k and the gates
"""

from collections.abc import Sequence

from ..._core.dtypes import name_of
from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device
from ..._cuda.language.views import in_vectors, permuted
from ..._cuda.tiles.accumulators import TILE
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.operands import VECTOR
from ..sums import add_many
from .backward import Backward
from .decayed_gradients import decayed_gradients_kernel
from .fused.gradients import GROUPS, GradientsVariant, fused_gradients_kernel
from .gate_gradients import gate_gradients_kernel
from .key_gradients import key_gradients_kernel
from .passes import Heads, Pass, plan_of
from .plan import ENTERING, SUMS_A_TILE
from .problem import Gradients, Problem, Rule
from .rounds import rounds_of
from .score_gradients import score_gradients_kernel
from .totals import add_parts


def _for_each_chunk(call: Pass, rows: int, heads: int, dtype: str, columns: int = TILE) -> Array:
    """(chunks, rows, heads, columns), with each head's rows together."""
    return permuted(call.device, call.device.scratch((call.count, heads, rows, columns), dtype), 0, 2, 1, 3)


def _for_each_step(call: Pass, heads: int, size: int) -> Array:
    return call.device.scratch((call.shape.batch, call.shape.time, heads, size), call.stored)


def _arrays(call: Pass, rounds: Sequence[Heads], d_out: Array, gradients: Gradients) -> Backward:
    """What is scratch has room for the heads of one round, and the rest is that of all heads."""
    shape, delta = call.shape, call.rule.delta
    shares, most = rounds[-1].shares.stop, len(rounds[0].heads)
    d_q, d_k = (own if shares == shape.key_heads else _for_each_step(call, shares, shape.keys) for own in gradients[:2])
    # The delta rule reads the values' gradient, which may be coarser than the operands.
    exact = not delta or name_of(gradients.v.dtype) == call.stored
    d_scores = d_system = call.no_tiles
    if not call.plan.fuses:
        d_scores = _for_each_chunk(call, TILE, len(rounds[0].shares), call.stored)
        d_system = _for_each_chunk(call, TILE, most, call.stored) if delta else d_scores
    return Backward(
        q=call.problem.q,
        k=call.problem.k,
        d_out=d_out,
        new_values=_for_each_step(call, most, shape.values) if delta else call.problem.v,
        d_values=gradients.v if exact else _for_each_step(call, shape.heads, shape.values),
        factors=call.factors,
        scores=call.scores if call.scores.size else call.mixings,
        states=_for_each_chunk(call, shape.values, most, call.stored, shape.keys),
        d_states=_for_each_chunk(call, shape.values, most, call.stored, shape.keys),
        d_scores=d_scores,
        d_system=d_system,
        sums=_for_each_chunk(call, ENTERING + SUMS_A_TILE * call.variant.key_tiles, most, "float32"),
        d_q=d_q,
        d_k=d_k,
        erase=call.problem.erase,
        d_erase=gradients.erase,
    )


def _of_round(call: Pass, arrays: Backward, which: Heads) -> Backward:
    heads, key_heads, shares = which
    here, shares_here = range(len(heads)), range(len(shares))
    own = dict(q=key_heads, k=key_heads, d_out=heads, d_values=heads, factors=heads, d_q=shares, d_k=shares)
    own |= dict(erase=heads, d_erase=heads)
    own |= dict(states=here, d_states=here, sums=here, d_scores=shares_here, d_system=shares_here)
    own |= dict(new_values=here if call.rule.delta else heads, scores=heads if call.variant.per_key else key_heads)
    return Backward(**{name: call.of(getattr(arrays, name), part) for name, part in own.items()})


def _chunks(call: Pass, which: Heads, arrays: Backward, gradients: Gradients, d_skip: Array, projects: bool) -> None:
    """`projects` says that these kernels take the gradients back through the norms; see `norms`."""
    device, problem, sequences, variant = call.device, call.problem, call.sequences, call.variant
    d_g, d_beta = call.of(gradients.g, which.heads), call.of(gradients.strength, which.heads)
    blocks = call.count * len(which.shares)
    key_blocks = blocks * (1 if projects else variant.key_tiles)
    if call.plan.fuses:
        together = len(which.heads) // len(which.shares)
        fused = GradientsVariant(call.copying_variant, call.rule.normalize, projects, together)
        resident, inverse_scale = min(blocks, device.multiprocessors), 1 / problem.scale if problem.scale else 0.0
        device.launch(fused_gradients_kernel, fused, resident, GROUPS * WARPS, arrays, sequences, inverse_scale)
    else:
        d_skip = arrays.sums if d_skip is None else call.of(permuted(device, d_skip, 0, 2, 1, 3), which.heads)
        device.launch(score_gradients_kernel, variant, blocks, WARPS, arrays, d_skip, sequences, problem.scale)
    if variant.per_key:
        g = call.of(problem.key_gates, which.heads)
        settings = variant, in_vectors(device, VECTOR, g, d_g), projects
        device.launch(decayed_gradients_kernel, settings, key_blocks, WARPS, arrays, g, d_g, sequences)
        d_g = None
    elif not call.plan.fuses:
        device.launch(key_gradients_kernel, (variant, projects), key_blocks, WARPS, arrays, sequences)
    if d_g is not None or d_beta is not None:
        gathering = arrays.sums, arrays.factors, d_g, d_beta, sequences
        call.by_warps(gate_gradients_kernel, variant, call.count * len(which.heads), *gathering)


def backward(
    device: Device,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    gradients: Gradients,
) -> None:
    d_out, d_final_state = cotangents
    plan = plan_of(device, rule, problem, sequences, (d_out, *problem[:3], *gradients[:3], gradients.erase))
    call = Pass(device, rule, problem, sequences, plan, saved)
    shape, variant = plan.shape, plan.variant
    if shape.suits_fused_kernels(problem.dtype) and not plan.fuses:  # so forward kept no tiles
        call.prepare()
    ahead = call.walk_of(problem.v, problem.start, None)
    back = call.walk_of(d_out, d_final_state, gradients.start, back=True)
    if not rule.delta:  # which has kept its own
        call.carry(ahead)
    call.carry(back, back=True)

    rounds = list(rounds_of(call))
    arrays = _arrays(call, rounds, d_out, gradients)
    projects = rule.normalize and shape.heads == shape.key_heads and variant.tile_type.aligned
    d_skip = None
    if variant.skips:
        ragged = sequences.cu_seqlens is not None or sequences.lengths is not None
        d_skip = device.scratch((call.count, shape.heads, variant.value_tiles, TILE), "float32", ragged)
    for which in rounds:
        own = _of_round(call, arrays, which)
        new_values = own.new_values if rule.delta else call.no_tiles
        call.launch(call.part_of(ahead, which)._replace(states=own.states, out=new_values))
        storing = call.part_of(back, which)._replace(states=own.d_states, out=own.d_values, reads=True)
        call.launch(storing, back=True, beside=True)
        _chunks(call, which, own, gradients, d_skip, projects)

    normalized = problem[:2] if rule.normalize and not projects else (None, None)
    add_parts(device, gradients.q, arrays.d_q, sequences, "float32", normalized[0])
    add_parts(device, gradients.k, arrays.d_k, sequences, "float32", normalized[1])
    add_parts(device, gradients.v, arrays.d_values, sequences, "float32")
    if d_skip is not None:
        by_value = device.view(d_skip, (call.count, shape.heads, shape.values), (*d_skip.strides[:2], d_skip.itemsize))
        add_many(device, gradients.skip, by_value, "float32")
