"""The layers of the delta rule: Gated DeltaNet (Yang et al., 2025) and Kimi Delta Attention (Kimi Team, 2025)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from .._core.checks import as_flag, as_number, check_choice
from ._checks import dividing, positive
from ._convolution import convolve, convolve_in_place, inputs_of, is_plain_convolution
from ._delta_mixing import delta_inputs, delta_mixer, log_decay
from ._gated_norm import GatedNorm
from ._layer import MarkingLayer, SequenceLayout, initial_dt_bias, is_plain, mark, precise, wide_parameter
from ._mixing import Operands, mix, mix_in_place


class _DeltaLayer(MarkingLayer):
    """A subclass adds the projections of the decay and of the output's gate, `A_log` and `dt_bias`."""

    A_log: nn.Parameter
    dt_bias: nn.Parameter
    _least_rate = 0
    b_proj: nn.Linear

    def __init__(
        self, hidden_size: int, expand_v: float, head_dim: int, num_heads: int, num_v_heads: int | None, mode: str,
        use_short_conv: bool, allow_neg_eigval: bool, conv_size: int, layer_idx: int | None, placed: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        check_choice("mode", mode, ("chunk", "fused_recurrent"))
        self.hidden_size = hidden_size = positive("hidden_size", hidden_size)
        self.head_dim = positive("head_dim", head_dim, MOST_KEYS)
        values = as_number("expand_v", expand_v) * head_dim
        self.head_v_dim = positive("expand_v * head_dim", int(values) if values.is_integer() else values, MOST_VALUES)
        self.num_v_heads = heads = (
            positive("num_heads", num_heads) if num_v_heads is None else positive("num_v_heads", num_v_heads)
        )
        self.num_heads = dividing("num_heads", num_heads, "num_v_heads", heads)
        self.conv_size = positive("conv_size", conv_size)
        self.use_short_conv = as_flag("use_short_conv", use_short_conv)
        self.allow_neg_eigval = as_flag("allow_neg_eigval", allow_neg_eigval)
        self.mode, self.layer_idx = mode, layer_idx
        self._widths = num_heads * head_dim, num_heads * head_dim, heads * self.head_v_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, each, False, **placed) for each in self._widths)

    def _add_convolutions(self, bias: bool, placed: Any) -> None:
        if self.use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (
                nn.Conv1d(width, width, self.conv_size, groups=width, bias=bias, **placed) for width in self._widths
            )

    def _add_output(self, eps: float, sigmoid: bool, placed: Any) -> None:
        self.o_norm = GatedNorm(self.head_v_dim, as_number("norm_eps", eps), **placed)
        self.o_norm.sigmoid = sigmoid
        self.o_proj = nn.Linear(self._widths[2], self.hidden_size, False, **placed)

    def _width(self) -> tuple[str, int]:
        return "hidden_size", self.hidden_size

    def _marks(self) -> dict[str, tuple[Any, ...]]:
        return dict(_no_weight_decay=(self.A_log, self.dt_bias))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As the authors do: exp(A_log) is uniform up to 16, and softplus(dt_bias) log-uniform from 0.001 to 0.1."""
        for child in self.modules():
            if isinstance(child, (nn.Linear, nn.Conv1d, GatedNorm)):
                child.reset_parameters()
        self.A_log.copy_((16 - torch.empty_like(precise(self.A_log)).uniform_(0, 16 - self._least_rate)).log())
        self.dt_bias.copy_(initial_dt_bias(precise(self.dt_bias), 0.001, 0.1, 1e-4))
        mark(self)

    def _state_shapes(self) -> dict[str, dict[str, int]]:
        pairs = zip(("q_conv", "k_conv", "v_conv"), self._widths, strict=True) if self.use_short_conv else ()
        shapes = {name: dict(channels=width, width=self.conv_size - 1) for name, width in pairs}
        return shapes | dict(h=dict(heads=self.num_v_heads, keys=self.head_dim, values=self.head_v_dim))

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The log decay, and what gates the output."""
        raise NotImplementedError

    def _mix(self, x: Tensor, state: Any, layout: SequenceLayout) -> tuple[Tensor, Any]:
        return self._run(x, state, layout, in_place=False)

    def _mix_in_place(self, x: Tensor, state: Any, layout: SequenceLayout, *_: Tensor) -> Tensor:
        return self._run(x, state, layout, in_place=True)[0]

    def _run(self, x: Tensor, state: Any, layout: SequenceLayout, in_place: bool) -> tuple[Tensor, Any]:
        *states, h = self._checked_parts(state, layout.seqs)
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        convs = (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()
        convolutions, called = [], []
        if all([is_plain_convolution(conv) for conv in convs]):
            convolutions = [inputs_of(conv, own) for conv, own in zip(convs, states, strict=True)]
            qkv = qkv if convs else [functional.silu(each) for each in qkv]
        else:
            for i, conv in enumerate(convs):
                convolving = conv, qkv[i], states[i], self.conv_size, layout
                qkv[i], last = (convolve_in_place(*convolving), None) if in_place else convolve(*convolving)
                called.append(last)

        g, z = self._gates(x)
        beta = precise(self.b_proj(x)).sigmoid()
        others = delta_inputs(g, 2 * beta if self.allow_neg_eigval else beta, h)
        norm = self.o_norm.settings() if is_plain(self.o_norm, GatedNorm) else None
        mixer = delta_mixer(self.num_heads, self.head_dim, self.num_v_heads, self.head_v_dim, norm)
        given = Operands((*qkv, z if norm else None), tuple(convolutions), others, self.o_norm.weight if norm else None)
        y, *finals = (mix_in_place(mixer, given, layout),) if in_place else mix(mixer, given, layout)
        if not norm:
            by_head = self.num_v_heads, self.head_v_dim
            y = self.o_norm(y.unflatten(2, by_head), None if z is None else z.unflatten(2, by_head)).flatten(2)
        return self.o_proj(y), (*called, *finals)


class GatedDeltaNet(_DeltaLayer):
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
        check_choice("output_gate_activation", output_gate_activation, ("swish", "silu", "sigmoid"))
        placed: Any = dict(device=device, dtype=dtype)
        sizes = hidden_size, expand_v, head_dim, num_heads, num_v_heads
        super().__init__(*sizes, mode, use_short_conv, allow_neg_eigval, conv_size, layer_idx, placed)
        self.use_gate, self.output_gate_activation = as_flag("use_gate", use_gate), output_gate_activation
        self.a_proj, self.b_proj = (nn.Linear(hidden_size, self.num_v_heads, False, **placed) for _ in range(2))
        self.A_log, self.dt_bias = (wide_parameter(self.q_proj.weight, self.num_v_heads) for _ in range(2))
        self._add_convolutions(conv_bias, placed)
        if use_gate:
            self.g_proj = nn.Linear(hidden_size, self._widths[2], False, **placed)
        self._add_output(norm_eps, output_gate_activation == "sigmoid", placed)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that was pickled whole may have a norm that does not know its gate."""
        super().__setstate__(state)
        self.o_norm.sigmoid = self.output_gate_activation == "sigmoid"

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return log_decay(self.a_proj(x), self.A_log, self.dt_bias), self.g_proj(x) if self.use_gate else None


class KimiDeltaAttention(_DeltaLayer):
    """`GatedDeltaNet` with a decay for each key, and the constructor and parameter names of flash-linear-attention's.

    The decay's projection `f_proj` and the output's gate `g_proj` have a low rank, and that gate is a sigmoid. With a
    `lower_bound`, the log decay is `lower_bound * sigmoid(exp(A_log) * (f_proj(x) + dt_bias))`. With `safe_gate`,
    `A_log` starts at 0.

    >>> y, state = KimiDeltaAttention(32, head_dim=8, num_heads=3)(torch.randn(2, 5, 32))
    >>> state[-1].shape
    torch.Size([2, 3, 8, 8])
    """

    _least_rate = 1

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        placed: Any = dict(device=device, dtype=dtype)
        sizes = hidden_size, expand_v, head_dim, num_heads, num_v_heads
        super().__init__(*sizes, mode, use_short_conv, allow_neg_eigval, conv_size, layer_idx, placed)
        if lower_bound is not None and not as_number("lower_bound", lower_bound) < 0:
            raise ValueError(f"lower_bound is {lower_bound}; expected a negative number, or None")
        self.safe_gate, self.lower_bound = as_flag("safe_gate", safe_gate), lower_bound

        def low_rank(width: int, bias: bool) -> nn.Sequential:
            down = nn.Linear(hidden_size, self.head_v_dim, False, **placed)
            return nn.Sequential(down, nn.Linear(self.head_v_dim, width, bias, **placed))

        heads = self.num_v_heads
        self._add_convolutions(conv_bias, placed)
        self.f_proj, self.b_proj = low_rank(heads * head_dim, False), nn.Linear(hidden_size, heads, False, **placed)
        self.A_log, self.dt_bias = (wide_parameter(self.q_proj.weight, size) for size in (heads, heads * head_dim))
        self.g_proj = low_rank(self._widths[2], True)
        self._add_output(norm_eps, True, placed)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As the authors do: exp(A_log) is uniform from 1 to 16, and softplus(dt_bias) log-uniform up to 0.1."""
        super().reset_parameters()
        self.A_log.mul_(not self.safe_gate)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        raw = self.f_proj(x).unflatten(2, (self.num_v_heads, self.head_dim))
        return log_decay(raw, self.A_log, self.dt_bias, self.lower_bound), self.g_proj(x)
