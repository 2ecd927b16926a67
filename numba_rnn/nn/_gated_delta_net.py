"""The Gated DeltaNet layer (Yang, Kautz and Hatamizadeh, 2025)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from .._core.checks import as_flag, as_number, check_choice
from .._core.op import Call
from .._ops.linear_attention.contract import DELTA_RULE, Inputs, options_of
from .._runtime.dispatch import call
from .._runtime.torch.bridge import call_in_place
from ._checks import checked_state, dividing, positive
from ._convolution import convolve, convolve_in_place
from ._gated_norm import GatedNorm
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, mark, precise


class GatedDeltaNet(MarkingLayer):
    """The gated delta rule as a layer, with the constructor and the parameter names of flash-linear-attention's.

        q, k, v = silu(causal_conv1d(projections of x))
        g = -exp(A_log) * softplus(a_proj(x) + dt_bias);  beta = sigmoid(b_proj(x))
        y = o_proj(rms_norm(gated_delta_rule(q, k, v, g, beta, normalize_qk=True)) * silu(g_proj(x)))

    `x` and `y` are (batch, time, hidden_size). There are `num_heads` heads of `head_dim` keys, and `num_v_heads` of
    `expand_v * head_dim` values. `allow_neg_eigval` doubles beta. The state is `(q_conv, k_conv, v_conv, h)`: three of
    (seqs, channels, conv_size - 1), and the op's. Without `use_short_conv` it is `(h,)`. `mode` and `layer_idx` are
    accepted and not needed.

    >>> y, state = GatedDeltaNet(32, head_dim=8, num_heads=3)(torch.randn(2, 5, 32))
    >>> state[-1].shape
    torch.Size([2, 3, 8, 16])
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("mode", mode, ("chunk", "fused_recurrent"))
        check_choice("output_gate_activation", output_gate_activation, ("swish", "silu", "sigmoid"))
        self.hidden_size = hidden_size = positive("hidden_size", hidden_size)
        self.head_dim = positive("head_dim", head_dim, MOST_KEYS)
        values = as_number("expand_v", expand_v) * head_dim
        self.head_v_dim = positive("expand_v * head_dim", int(values) if values.is_integer() else values, MOST_VALUES)
        self.num_v_heads = heads = (
            positive("num_heads", num_heads) if num_v_heads is None else positive("num_v_heads", num_v_heads)
        )
        self.num_heads = dividing("num_heads", num_heads, "num_v_heads", heads)
        self.conv_size = positive("conv_size", conv_size)
        self.use_gate = as_flag("use_gate", use_gate)
        self.use_short_conv = as_flag("use_short_conv", use_short_conv)
        self.allow_neg_eigval = as_flag("allow_neg_eigval", allow_neg_eigval)
        self.output_gate_activation, self.mode, self.layer_idx = output_gate_activation, mode, layer_idx

        placed: Any = dict(device=device, dtype=dtype)
        self._widths = num_heads * head_dim, num_heads * head_dim, heads * self.head_v_dim
        self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.b_proj = (
            nn.Linear(hidden_size, width, False, **placed) for width in (*self._widths, heads, heads)
        )
        wide: Any = dict(device=device, dtype=torch.promote_types(self.q_proj.weight.dtype, torch.float32))
        self.A_log = nn.Parameter(torch.empty(heads, **wide))
        self.dt_bias = nn.Parameter(torch.empty(heads, **wide))
        if use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (
                nn.Conv1d(width, width, conv_size, groups=width, bias=conv_bias, **placed) for width in self._widths
            )
        if use_gate:
            self.g_proj = nn.Linear(hidden_size, self._widths[2], False, **placed)
        self.o_norm = GatedNorm(self.head_v_dim, as_number("norm_eps", norm_eps), **placed)
        self.o_proj = nn.Linear(self._widths[2], hidden_size, False, **placed)
        self.reset_parameters()

    def _width(self) -> tuple[str, int]:
        return "hidden_size", self.hidden_size

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.A_log, self.dt_bias))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As the authors do: exp(A_log) is uniform up to 16, and softplus(dt_bias) log-uniform from 0.001 to 0.1."""
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]
        self.A_log.copy_((16 - torch.empty_like(precise(self.A_log)).uniform_(0, 16)).log())
        self.dt_bias.copy_(initial_dt_bias(precise(self.dt_bias), 0.001, 0.1, 1e-4))
        mark(self)

    def _checked(self, state: Any, seqs: int) -> tuple[Any, ...]:
        shapes = {}
        if self.use_short_conv:
            for i, name in enumerate(("q_conv", "k_conv", "v_conv")):
                shapes[name] = dict(seqs=seqs, channels=self._widths[i], width=self.conv_size - 1)
        h = dict(seqs=seqs, heads=self.num_v_heads, keys=self.head_dim, values=self.head_v_dim)
        return checked_state(state, **shapes, h=h)

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        *convs, h = self._checked(state, layout.seqs)
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        new_convs = []
        for i, conv in enumerate(self._convolutions()):
            qkv[i], new_conv = convolve(conv, qkv[i], convs[i], self.conv_size, layout)
            new_convs.append(new_conv)
        o, h = call(self._recurrence(x, qkv, h, layout))
        return self._output(x, o), (*new_convs, h)

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout) -> Tensor:
        *convs, h = self._checked(state, layout.seqs)
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        for i, conv in enumerate(self._convolutions()):
            qkv[i] = convolve_in_place(conv, qkv[i], convs[i], self.conv_size, layout)
        [o] = call_in_place(self._recurrence(x, qkv, h, layout))
        return self._output(x, o)

    def _convolutions(self) -> tuple[nn.Conv1d, ...]:
        return (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()

    def _recurrence(self, x: Tensor, qkv: list[Tensor], h: Tensor | None, layout: SequenceLayout) -> Call:
        q, k, v = qkv if self.use_short_conv else map(functional.silu, qkv)
        by_key_head = self.num_heads, self.head_dim
        g = -precise(self.A_log).exp() * functional.softplus(precise(self.a_proj(x)) + self.dt_bias)
        beta = precise(self.b_proj(x)).sigmoid()
        inputs = Inputs(
            q=q.unflatten(2, by_key_head),
            k=k.unflatten(2, by_key_head),
            v=v.unflatten(2, (self.num_v_heads, self.head_v_dim)),
            g=g,
            beta=2 * beta if self.allow_neg_eigval else beta,
            erase=None,
            initial_state=h,
        )
        return Call(DELTA_RULE, inputs, *layout[1:], options_of(None, True, "auto"), None)

    def _output(self, x: Tensor, o: Tensor) -> Tensor:
        gate = self.g_proj(x).unflatten(2, o.shape[2:]) if self.use_gate else None
        if gate is not None and self.output_gate_activation == "sigmoid":
            return self.o_proj((self.o_norm(o) * gate.sigmoid()).flatten(2))
        return self.o_proj(self.o_norm(o, gate).flatten(2))
