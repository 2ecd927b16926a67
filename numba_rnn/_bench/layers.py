"""The layers' rows of the benchmark."""

import copy
import math
from typing import Any

import numpy as np
import torch

from .. import nn
from .._core.cases import Arguments, Workload
from ..compat import torch as drop_in
from .measure import Case

# The tolerance rule allows for one rounding. A layer rounds at each of the products and ops in a chain of six.
ROUNDINGS = math.sqrt(6)

WORKLOADS = (
    ("Mamba", Workload("cuda", (8, 2048, 768), "bfloat16")),
    ("Mamba", Workload("cuda", (4, 2048, 2560), "bfloat16")),
    ("Mamba", Workload("cuda", (128, 196, 384), "bfloat16")),
    ("Mamba", Workload("cuda", (1, 32768, 1024), "bfloat16")),
    ("Mamba", Workload("cuda", (1, 16384, 768), "bfloat16", dict(documents=24))),
    ("Mamba2", Workload("cuda", (8, 2048, 768), "bfloat16")),
    ("Mamba2", Workload("cuda", (4, 4096, 2560), "bfloat16")),
    *((kind, Workload("cpu", (4, 256, 128), "float32")) for kind in ("Mamba", "Mamba2")),
)

# (batch, time, inputs, hidden). A cell's layer rounds at its projection, its recurrence and its gradients' products.
CELL_SHAPES = (
    (32, 1024, 256, 256),
    (64, 256, 512, 512),
    (16, 1024, 768, 768),
    (64, 70, 1024, 1024),
    (256, 128, 128, 128),
)
WIDE_SHAPES = (1024, 64, 512), (256, 100, 1024), (128, 128, 2048)
OTHER_SHAPES = ("GRU", (1024, 64, 512)), ("LSTM", (8, 16000, 64)), ("LSTM", (4096, 16, 256)), ("LSTM", (4096, 1, 256))
CELL_ROUNDINGS = math.sqrt(3)
CELL_WORKLOADS = (
    *(("LSTM", Workload("cuda", shape, dtype)) for dtype in ("float16", "bfloat16") for shape in CELL_SHAPES),
    *(("LSTM", Workload("cuda", shape, "float32", tf32=True)) for shape in CELL_SHAPES),
    *(("GRU", Workload("cuda", shape, dtype)) for dtype in ("float16", "bfloat16") for shape in CELL_SHAPES),
    *(("LSTM", Workload("cuda", (*shape, shape[-1]), "float16")) for shape in WIDE_SHAPES),
    *((kind, Workload("cuda", (*shape, shape[-1]), "float32", tf32=True)) for kind, shape in OTHER_SHAPES),
    *((kind, Workload("cpu", (16, 256, 128, 128), "float32")) for kind in ("LSTM", "GRU")),
)


def cell_cases(kind: str, workload: Workload) -> tuple[Case, Case, Arguments]:
    """Our stand-in for torch's layer of that name, torch's own with the same weights, and its results in float64."""
    batch, time, inputs, hidden = workload.shape
    settings: Arguments = dict(batch_first=True, device=workload.device, dtype=getattr(torch, workload.dtype))
    ours = getattr(drop_in, kind)(inputs, hidden, **settings)
    x = torch.randn(batch, time, inputs, device=workload.device, dtype=settings["dtype"])

    def case_of(layer: Any, cotangent: Any = None) -> Case:
        layer.load_state_dict(ours.state_dict())
        given = x.to(layer.weight_ih_l0.dtype, copy=True).requires_grad_()
        return Case(lambda x, **parameters: layer(x), dict(x=given, **dict(layer.named_parameters())), cotangent)

    case = case_of(ours)
    theirs = getattr(torch.nn, kind)(inputs, hidden, **settings)
    exact = getattr(torch.nn, kind)(inputs, hidden, **settings | dict(dtype=torch.float64))
    return case, case_of(theirs), case_of(exact, case.cotangent.double()).results()


def mamba_case(kind: str, workload: Workload) -> tuple[Case, Arguments]:
    """That layer on (batch, time, d_model), and the results of a copy in a wider type that calls its children."""
    dtype = getattr(torch, workload.dtype)
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    layer = getattr(nn, kind)(workload.shape[2], device=workload.device, dtype=dtype)
    x = torch.randn(workload.shape, device=workload.device, dtype=dtype)
    edges = None
    if documents := workload.options.get("documents"):
        cuts = np.random.default_rng(0).choice(workload.shape[1], documents - 1, replace=False)
        edges = torch.tensor([0, *sorted(cuts.tolist()), workload.shape[1]], device=workload.device)

    def case_of(layer: torch.nn.Module, x: torch.Tensor, cotangent: Any = None) -> Case:
        arguments = dict(x=x.requires_grad_(), **dict(layer.named_parameters()))
        return Case(lambda x, **parameters: layer(x, cu_seqlens=edges), arguments, cotangent)

    unfused = copy.deepcopy(layer).to(wider)
    for child in unfused.children():
        child.register_forward_hook(lambda *_: None)
    case = case_of(layer, x.clone())
    with torch.backends.cudnn.flags(enabled=False):
        return case, case_of(unfused, x.to(wider), case.cotangent.to(wider)).results()
