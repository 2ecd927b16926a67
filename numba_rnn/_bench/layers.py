"""The layers' rows of the benchmark."""

import copy
import math
from typing import Any

import numpy as np
import torch

from .. import nn
from .._core.cases import Arguments, Workload
from .measure import Case

# The tolerance rule allows for one rounding. A layer rounds at each of the products and ops in a chain of six.
ROUNDINGS = math.sqrt(6)

WORKLOADS = (
    Workload("cuda", (8, 2048, 768), "bfloat16"),
    Workload("cuda", (4, 2048, 2560), "bfloat16"),
    Workload("cuda", (128, 196, 384), "bfloat16"),
    Workload("cuda", (1, 32768, 1024), "bfloat16"),
    Workload("cuda", (1, 16384, 768), "bfloat16", dict(documents=24)),
    Workload("cpu", (4, 256, 128), "float32"),
)


def mamba_case(workload: Workload) -> tuple[Case, Arguments]:
    """`nn.Mamba` on (batch, time, d_model), and the results of a copy in a wider type that calls its children."""
    dtype = getattr(torch, workload.dtype)
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    layer = nn.Mamba(workload.shape[2], device=workload.device, dtype=dtype)
    x = torch.randn(workload.shape, device=workload.device, dtype=dtype)
    edges = None
    if documents := workload.options.get("documents"):
        cuts = np.random.default_rng(0).choice(workload.shape[1], documents - 1, replace=False)
        edges = torch.tensor([0, *sorted(cuts.tolist()), workload.shape[1]], device=workload.device)

    def case_of(layer: nn.Mamba, x: torch.Tensor, cotangent: Any = None) -> Case:
        arguments = dict(x=x.requires_grad_(), **dict(layer.named_parameters()))
        return Case(lambda x, **parameters: layer(x, cu_seqlens=edges), arguments, cotangent)

    unfused = copy.deepcopy(layer).to(wider)
    for child in unfused.children():
        child.register_forward_hook(lambda *_: None)
    case = case_of(layer, x.clone())
    with torch.backends.cudnn.flags(enabled=False):
        return case, case_of(unfused, x.to(wider), case.cotangent.to(wider)).results()
