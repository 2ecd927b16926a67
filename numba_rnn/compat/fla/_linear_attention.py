"""Gated linear attention as flash-linear-attention 0.6 calls it. Each function runs the fastest form."""

from collections.abc import Callable
from typing import Any

from ..._core.checks import as_flag
from ..._ops.linear_attention import gated_linear_attention

_UNSUPPORTED = "cp_context", "gv", "head_first", "return_intermediate_states"
# These tune fla's speed, or are other forms of `cu_seqlens`. The last are what a model's call passes on to each layer.
_HARMLESS = (
    *("chunk_size", "chunk_indices", "cu_seqlens_cpu", "checkpoint_level", "disable_recompute", "safe_gate"),
    *("use_graph", "max_num_seqs", "use_cache", "output_attentions", "output_hidden_states", "return_dict"),
    *("num_items_in_batch", "output_router_logits", "max_length_q", "max_length_k"),
)
_READ = "transpose_state_layout", "state_v_first", "reverse", "out"


def up_to_the_end(op: Callable[..., Any], *arrays: Any, cu_seqlens: Any, **keywords: Any) -> Any:
    """With tensors, `cu_seqlens` may end early. The rest is padding, whose output is 0."""
    first = arrays[0]
    if cu_seqlens is not None and hasattr(first, "requires_grad") and first.ndim > 1:
        from .._tensors import end_of, padded_to

        if (end := end_of(cu_seqlens, first.shape[1])) < first.shape[1]:
            o, state = op(*(x if x is None else x[:, :end] for x in arrays), cu_seqlens=cu_seqlens, **keywords)
            return padded_to(o, first.shape[1]), state
    return op(*arrays, cu_seqlens=cu_seqlens, **keywords)


def run(op: Callable[..., Any], *arrays: Any, given: dict[str, Any], reads: Any = (), **keywords: Any) -> Any:
    """`given` holds an adapter's arguments, and `reads` names those among its `kwargs` that the caller has used."""
    extra = given.get("kwargs", {})
    given = given | extra
    for name in (*_UNSUPPORTED, *(name for name in extra if name not in (*_HARMLESS, *_READ, *reads))):
        if given.get(name) is not None and given[name] is not False:
            raise NotImplementedError(f"{name} was given, but numba_rnn does not support it")
    swaps = as_flag("state_v_first", given.get("state_v_first") or given.get("transpose_state_layout") or False)

    def laid_out(state: Any) -> Any:
        return state.swapaxes(2, 3) if swaps and getattr(state, "ndim", 0) == 4 else state

    o, state = up_to_the_end(
        op,
        *arrays,
        scale=given["scale"],
        initial_state=laid_out(given["initial_state"]),
        cu_seqlens=given["cu_seqlens"],
        reverse=given.get("reverse") or False,
        **keywords,
    )
    if (out := given.get("out")) is not None:
        if out.shape != o.shape:
            raise ValueError(f"out has shape {tuple(out.shape)}; expected {tuple(o.shape)}")
        out[...] = o
    wants_state = as_flag("output_final_state", given["output_final_state"] or False)
    return o if out is None else out, laid_out(state) if wants_state else None


def chunk_gla(
    q: Any, k: Any, v: Any, g: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None,
    return_intermediate_states: bool = False, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """`numba_rnn.gated_linear_attention`. Returns `(o, final_state)`, with None unless `output_final_state`.

    With `state_v_first`, the last two axes of the states are swapped.
    """
    return run(gated_linear_attention, q, k, v, g, given=locals())


def fused_recurrent_gla(
    q: Any, k: Any, v: Any, gk: Any = None, gv: Any = None, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, reverse: bool = False, state_v_first: bool = False, cu_seqlens: Any = None,
    out: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_gla`, with the gate `gk`. A gate for each value, `gv`, is refused."""
    return run(gated_linear_attention, q, k, v, gk, given=locals())


def chunk_simple_gla(
    q: Any, k: Any, v: Any, g: Any = None, g_gamma: Any = None, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None,
    **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_gla`, with a log decay for each head: `g` of (batch, time, heads), or a constant tensor `g_gamma`."""
    return run(gated_linear_attention, q, k, v, _head_gate(v, g, g_gamma), given=locals())


def fused_recurrent_simple_gla(
    q: Any, k: Any, v: Any, g: Any = None, g_gamma: Any = None, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, reverse: bool = False, state_v_first: bool = False, cu_seqlens: Any = None,
    out: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_simple_gla`."""
    return run(gated_linear_attention, q, k, v, _head_gate(v, g, g_gamma), given=locals())


def _head_gate(v: Any, g: Any, g_gamma: Any) -> Any:
    if g_gamma is None:
        return g
    if g_gamma.shape != v.shape[2:3]:
        raise ValueError(f"g_gamma has shape {tuple(g_gamma.shape)}; expected (heads,) = {tuple(v.shape[2:3])}")
    return g_gamma.expand(v.shape[:3]) if g is None else g + g_gamma
