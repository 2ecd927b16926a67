"""What the runtime itself costs: the host's time for a call, and memory that grows as the lengths vary."""

import gc
import random
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import nn, scan, selective_scan
from .._core.optional import require
from .language_model import LanguageModel

Record = dict[str, Any]
STEPS = 1000
_TRAINED = "EGRU", "LSTM", "GatedDeltaNet", "GatedSlotAttention", "Mamba", "Mamba2", "MinGRU", "MultiHeadRNN", "RWKV7"
LENGTHS = range(16, 144)  # of the run that looks for growing memory


@torch.no_grad()
def host_time(device: str) -> Record:
    """The median microseconds until a small `selective_scan` call returns."""

    def arguments(length: int) -> list[Tensor]:
        shapes = (1, length, 64), (1, length, 64), (64, 16), (1, length, 16), (1, length, 16)
        return [torch.zeros(shape, device=device) for shape in shapes]

    def microseconds(calls: list[list[Any]], op: Any = selective_scan, **keywords: Any) -> float:
        times = []
        for given in calls:
            began = time.perf_counter()
            op(*given, **keywords)
            times.append(time.perf_counter() - began)
        return 1e6 * statistics.median(times)

    same = [arguments(16)] * 500
    packed = microseconds(same, cu_seqlens=torch.tensor([0, 5, 16], device=device))
    record = dict(
        repeated=microseconds(same), packed=packed, new_length=microseconds(list(map(arguments, range(17, 217))))
    )
    listed = ", ".join(f"{name.replace('_', ' ')} {value:.0f}" for name, value in record.items())
    cell, x = torch.nn.LSTMCell(64, 64, device=device), same[0][0]

    def step(state: Any, x: Any) -> Any:
        state = cell(x, state)
        return state[0], state

    record["scan"] = microseconds([[step, (x[:, 0], x[:, 1]), x]] * 200, scan)
    print(f"\nMicroseconds of a small selective_scan call on the host: {listed}")
    print(f"Microseconds of a scan of an LSTM's step: {record['scan']:.0f}", flush=True)
    return record


def memory_growth(device: str) -> Record:
    """Trains a layer on each op, on random lengths, once the caches have seen them and the allocators settled."""
    with torch.device(device):
        model = LanguageModel(32, (getattr(nn, name)(32) for name in _TRAINED))
        tokens = torch.randint(256, (2, LENGTHS[-1] + 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def mebibytes_after(lengths: Any) -> list[float]:
        for length in lengths:
            functional.cross_entropy(model(tokens[:, :length])[0].mT, tokens[:, 1 : length + 1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        on_gpu = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if device == "cuda" else (0, 0)
        return [amount / 2**20 for amount in (_resident_bytes(), *on_gpu)]

    lengths = random.Random(0)
    before = mebibytes_after([*reversed(LENGTHS), *lengths.choices(LENGTHS, k=STEPS // 2)])
    after = mebibytes_after(lengths.choices(LENGTHS, k=STEPS))
    host, on_device, pool = (later - earlier for earlier, later in zip(before, after, strict=True))
    memories = f"host {host:+.1f} MiB" + (
        f", device {on_device:+.1f} MiB, its pool {pool:+.1f}" if device == "cuda" else ""
    )
    print(f"\nMemory over {STEPS:,} training steps of varying lengths: {memories}", flush=True)
    return dict(steps=STEPS, host_mib=host, device_mib=on_device, device_pool_mib=pool)


def _resident_bytes() -> int:
    return require("psutil", "numba-rnn bench").Process().memory_info().rss
