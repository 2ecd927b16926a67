"""The two ops on the CPU."""

from typing import Any

from ..._algorithms.chunked.problem import Gradients, Rule
from ..._algorithms.recurrent import cpu
from ..._core.sequences import Sequences
from ..._cpu.threads import Threads
from .contract import Inputs, Options, problem_of


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    cpu.forward(device, _rule(inputs, options), problem_of(inputs, options), sequences, outputs, acc_dtype)


def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Threads,
) -> None:
    problem = problem_of(inputs, options)
    cpu.backward(device, _rule(inputs, options), problem, sequences, cotangents, Gradients(*gradients), acc_dtype)


def _rule(inputs: Inputs, options: Options) -> Rule:
    return Rule(delta=inputs.beta is not None, normalize=options.normalize_qk)
