"""The projection and its gradients, by the library."""

from typing import Any

from ..._algorithms.persistent.weight_gradient import sum_over_steps
from ..._cuda.language import Device
from ..._cuda.language.matrix import operand_type
from ..._cuda.language.views import permuted
from .contract import Inputs, Options


def _operand(options: Options, device: Device) -> str:
    device.tf32 = options.tf32
    return operand_type("float32", "float32", device)


def forward(inputs: Inputs, _: Any, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Device) -> None:
    device.multiply(outputs[0], inputs.x, permuted(device, inputs.weight, 1, 0), _operand(options, device))


def backward(
    inputs: Inputs,
    _: Any,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Device,
) -> None:
    operand = _operand(options, device)
    device.multiply(gradients.x, cotangents[0], inputs.weight, operand)
    sum_over_steps(device, gradients.weight, cotangents[0], inputs.x, operand)
