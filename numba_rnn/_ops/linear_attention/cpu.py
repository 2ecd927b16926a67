"""The two ops on the CPU."""

from typing import Any

from ..._algorithms.recurrent import cpu
from ..._core.sequences import Sequences
from ..._cpu.threads import Threads
from .contract import Inputs, Options, gradients_of, problem_of, rule_of


def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    cpu.forward(device, rule_of(inputs, options), problem_of(inputs, options), sequences, outputs, acc_dtype)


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
    cpu.backward(device, rule_of(inputs, options), problem, sequences, cotangents, gradients_of(gradients), acc_dtype)
