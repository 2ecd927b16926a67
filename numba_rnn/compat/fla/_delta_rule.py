"""The delta rules as flash-linear-attention 0.6 calls them. Each function runs the fastest form."""

from typing import Any

from ... import math
from ..._ops.linear_attention import gated_delta_rule
from ._linear_attention import run

GATE_KEYWORDS = (
    *("g", "gk", "use_gate_in_kernel", "A_log", "dt_bias", "lower_bound"),
    *("use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
)


def chunk_gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None,
    chunk_indices: Any = None, cp_context: Any = None, return_intermediate_states: bool = False,
    disable_recompute: bool = False, use_graph: bool = False, max_num_seqs: int | None = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """`numba_rnn.gated_delta_rule`. Returns `(o, final_state)`, with None unless `output_final_state`.

    Args:
        use_qk_l2norm_in_kernel: the op's `normalize_qk`.
        use_beta_sigmoid_in_kernel: takes the sigmoid of the tensor `beta`, and doubles it if `allow_neg_eigval`.
        state_v_first: swaps the last two axes of the states.
        kwargs: with `use_gate_in_kernel`, the log decay is `-exp(A_log) * softplus(g + dt_bias)`, of tensors.
    """
    return _delta_rule(locals())


def fused_recurrent_gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any = None, gk: Any = None, gv: Any = None, beta: Any = None, scale: float | None = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, A_log: Any = None, dt_bias: Any = None, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_gated_delta_rule`. `gk` is a log decay for each key, `beta` defaults to 1, and `gv` is refused."""
    return _delta_rule(locals())


def chunk_delta_rule(
    q: Any, k: Any, v: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Any = None,
    cu_seqlens_cpu: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_gated_delta_rule`, with no decay."""
    return _delta_rule(locals())


def fused_recurrent_delta_rule(
    q: Any, k: Any, v: Any, beta: Any = None, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Any = None,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_delta_rule`. `beta` defaults to 1."""
    return _delta_rule(locals())


def chunk_kda(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, safe_gate: bool = False,
    lower_bound: float | None = None, disable_recompute: bool = False, return_intermediate_states: bool = False,
    state_v_first: bool = False, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None, cp_context: Any = None,
    use_graph: bool = False, max_num_seqs: int | None = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """Kimi's form of `chunk_gated_delta_rule`, where `g` is (batch, time, heads, keys).

    With `use_gate_in_kernel` and a `lower_bound`, the log decay is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
    """
    return _delta_rule(locals())


def fused_recurrent_kda(
    q: Any, k: Any, v: Any, g: Any, beta: Any, A_log: Any = None, dt_bias: Any = None, scale: float | None = None,
    initial_state: Any = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
    lower_bound: float | None = None, state_v_first: bool = False, cu_seqlens: Any = None, **kwargs: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """As `chunk_kda`."""
    return _delta_rule(locals())


def _delta_rule(given: dict[str, Any]) -> tuple[Any, Any]:
    given = given | given.get("kwargs", {})
    arrays = given["q"], given["k"], given["v"], log_decay(given), _beta(given)
    normalizes = given["use_qk_l2norm_in_kernel"] or False
    return run(gated_delta_rule, *arrays, given=given, reads=GATE_KEYWORDS, normalize_qk=normalizes)


def log_decay(given: dict[str, Any]) -> Any:
    g, gk = given.get("g"), given.get("gk")
    if given.get("use_gate_in_kernel"):
        if g is None:
            raise ValueError("use_gate_in_kernel is True, but g is None; expected the gate's input")
        A_log, dt_bias, lower_bound = given.get("A_log"), given.get("dt_bias"), given.get("lower_bound")
        for name, tensor, count in (("A_log", A_log, g.shape[2]), ("dt_bias", dt_bias, g.shape[2:].numel())):
            if tensor is not None and tensor.numel() != count:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {count} values")
        from ...nn._delta_mixing import log_decay as gate

        g = gate(g, A_log, dt_bias, lower_bound)
    return g if gk is None else gk if g is None else g[..., None] + gk


def _beta(given: dict[str, Any]) -> Any:
    v, beta = given["v"], given["beta"]
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if given.get("use_beta_sigmoid_in_kernel"):
        return (2 if given.get("allow_neg_eigval") else 1) * math.sigmoid(_precise(beta))
    if given.get("allow_neg_eigval"):
        raise ValueError("allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel with it")
    return beta


def _precise(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor
