"""What a scan must say of its mathematics.

Any run of steps has a *summary*, and the summaries of two adjacent runs `join` into that of both. Joining is
associative, so threads can summarise their own steps at once. A state is the summary of everything before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core.dtypes import real_type
from ..._cuda.language import Scalar


class Summary(NamedTuple):
    """Each monoid says what these mean, and uses the first `parts` of them."""

    value: Scalar
    exponent: Scalar  # real
    scale: Scalar


class Monoid(NamedTuple):
    parts: int
    empty: Callable[[], Summary]  # of no steps
    step: Callable[[Summary, Scalar, Scalar], Summary]  # (summary, a, x), with one more step
    join: Callable[[Summary, Summary], Summary]  # (earlier, later)


class Tuning(NamedTuple):
    """As many values a thread, and threads a multiprocessor, as the registers hold."""

    width: int
    steps: int
    max_warps: int
    min_blocks: int


class Recurrence(NamedTuple):
    """A scan and its adjoint, which is a scan too, from the last step to the first."""

    forward: Monoid
    idle: Scalar  # the x that, with an a of 1, changes nothing
    output: Callable[[Summary], Scalar]
    tuning: Callable[[bool, bool], Tuning]  # in float32, from whether it is backward and whether vectors can be used
    adjoint: Any = None
    mirrored: Any = None  # the summary of a run -> what its adjoint's summary starts from
    # (state before, state after, a, x, d_y) -> the adjoint's a and d_y, and one more value that `gradients` needs
    linearised: Any = None
    gradients: Any = None  # (adjoint before, adjoint after, d_y, that value) -> d_a, d_x


RecurrenceFactory: TypeAlias = Callable[[str], Recurrence]  # from the name of the working type


def scalars(name: str) -> tuple[Any, Any]:
    """The real type, and the working type itself."""
    return np.dtype(real_type(name)).type, np.dtype(name).type
