"""The op that `recurrence` makes of a step."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from ..._core.checks import as_parts
from ..._core.op import Call, public
from ..._runtime.dispatch import call
from ..._steps import source, units
from ..._steps.evaluation import DirectStep
from ..._steps.graph import is_compiling
from ..._steps.units import derive
from .contract import Options, op_for

_trace_once = functools.cache(units.trace)


def _length(array: Any) -> int:
    return 0 if array is None else operator.index(array.shape[0])


@public
class Cell:
    """It keeps the step and nothing that was learnt from it, so a copy or a change of the step needs no care."""

    def __init__(self, states: int, step: Callable[..., Any]) -> None:
        if not callable(step):
            raise TypeError(f"the step is {step!r}; expected a function of (state, x, r, p)")
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):  # not `wraps`: the signature is its own
            setattr(self, name, getattr(step, name, getattr(type(step), name)))
        self._step = step
        self._op = op_for(states)
        self._part_names = tuple(f"state[{j}]" for j in range(states))
        self._reads_parameters = units.may_read_parameters(step)
        self._is_shipped = str(self.__module__).startswith("numba_rnn.") and hasattr(step, "__code__")

    def __reduce__(self) -> Any:
        """A decorated function is saved by its name, which is now this object's."""
        name = vars(self)["__qualname__"]
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), self._home())
        return name if found is self else (Cell, (len(self._part_names), self._step))

    def _home(self) -> Any:
        return sys.modules.get(self.__module__)

    def __repr__(self) -> str:
        return f"<recurrence {vars(self)['__qualname__']}>"

    def __call__(
        self,
        x: Any,
        weight: Any = None,
        parameters: Any = None,
        *,
        initial_state: Any = None,
        cu_seqlens: Any = None,
        lengths: Any = None,
        reverse: bool = False,
        backend: str | None = None,
    ) -> tuple[Any, tuple[Any, ...]]:
        return self._run(x, weight, parameters, initial_state, (cu_seqlens, lengths, reverse), backend)

    @property
    def step(self) -> DirectStep:
        return DirectStep(self._step)

    def source(self, inputs: int, gates: int = 0, parameters: int = 0) -> str:
        return source.readable(derive(self._traced(inputs, gates, parameters)))

    def _traced(self, inputs: int, gates: int, parameters: int) -> str:
        """A user's step may read anything, so it runs at each call. torch.compile follows it and guards those reads."""
        counts = units.Counts(len(self._part_names), inputs, gates, parameters)
        is_fixed = self._is_shipped and not is_compiling()
        return (_trace_once if is_fixed else units.trace)(self._step, counts)

    def _run(
        self, x: Any, weight: Any, parameters: Any, state: Any, layout: tuple[Any, ...], backend: Any, **options: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        if parameters is not None and not self._reads_parameters and getattr(parameters, "shape", (1,))[:1] != (0,):
            raise TypeError("parameters was given, but the step never reads p; a state is passed as initial_state=")
        inputs = self._op.inputs(x, weight, parameters, *as_parts("initial_state", state, *self._part_names))
        ranks = (x, 4), (weight, 4), (parameters, 2)
        well_formed = x is not None and all([each is None or getattr(each, "ndim", 0) == rank for each, rank in ranks])
        # Anything else is refused by the checks that all ops share, before they look at the step.
        text = self._traced(operator.index(x.shape[2]), _length(weight), _length(parameters)) if well_formed else ""
        cu_seqlens, lengths, reverse = layout
        y, *final = call(Call(self._op, inputs, cu_seqlens, lengths, reverse, Options(text, **options), backend))
        return y, tuple(final)
