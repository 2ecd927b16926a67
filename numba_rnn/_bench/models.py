"""`numba-rnn bench models`: whole models, rather than single ops."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import nn
from ..compat.mamba import InferenceParams, MambaConfig, MambaLMHeadModel
from .language_model import LanguageModel
from .measure import milliseconds, milliseconds_in_graph
from .overheads import host_time, memory_growth
from .recorded import recorded_language_model

Record = dict[str, Any]


class Size(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    batch: int
    length: int
    dtype: torch.dtype


FULL_SIZE = Size(768, 24, 50280, 8, 2048, torch.bfloat16)
SIZES = {"cuda": FULL_SIZE, "cpu": Size(128, 4, 1024, 4, 256, torch.float32)}


def run(device: str) -> Record:
    record = dict(mamba=mamba_language_model(device), generation=generation(device))
    record |= dict(memory_growth=memory_growth(device), host_time=host_time(device))
    if importlib.util.find_spec("transformers"):
        from . import patched_models

        return record | patched_models.run(device)
    print('\ntransformers is not installed, so its models are left out. Run: pip install ".[transformers]"')
    return record


def training_step(model: torch.nn.Module, loss: Callable[[], Tensor], on_gpu: bool) -> tuple[float, float | None]:
    """Its time, and on a GPU its peak memory beyond the weights and the optimiser."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    if not on_gpu:
        return milliseconds(step, on_gpu), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return milliseconds(step, on_gpu), (torch.cuda.max_memory_allocated() - before) / 2**20


def report_step(name: str, ms: float, peak: float | None, tokens: Tensor, note: str = "") -> None:
    memory = f", {peak:,.0f} MiB" if peak else ""
    print(f"  {name:11} {ms:,.1f} ms a step at {tuple(tokens.shape)}{memory}{note}", flush=True)


def mamba_language_model(device: str) -> Record:
    """`MambaLMHeadModel` with random weights: a training step, and a greedy token."""
    size = SIZES[device]
    on_gpu = device == "cuda"
    print(f"\nMambaLMHeadModel, {size.layers} layers of {size.width}", flush=True)
    config = MambaConfig(d_model=size.width, n_layer=size.layers, vocab_size=size.vocabulary)
    model = MambaLMHeadModel(config, device=device, dtype=size.dtype)
    tokens, targets = torch.randint(size.vocabulary, (2, size.batch, size.length), device=device)

    def loss() -> Tensor:
        return functional.cross_entropy(model(tokens).logits.float().flatten(0, 1), targets.flatten())

    ms, peak = training_step(model, loss, on_gpu)
    report_step("training", ms, peak, tokens)
    record: Record = dict(step_ms=ms, peak_mib=peak, token_ms={str(batch): _token(model, batch) for batch in (1, 64)})
    print(f"  a token     {_by_batch(record)}{', in a CUDA graph' * on_gpu}", flush=True)
    if on_gpu and size == FULL_SIZE:
        peer = record["peer"] = recorded_language_model()
        note = f"   (not measured in this run: recorded on an {peer['hardware']})"
        report_step(peer["peer"], peer["step_ms"], peer["peak_mib"], tokens, note)
        print(f"  its token   {_by_batch(peer)}")
    return record


def _by_batch(record: Record) -> str:
    return ", ".join(f"{ms:#.3g} ms at batch {batch}" for batch, ms in record["token_ms"].items())


@torch.no_grad()
def _token(model: MambaLMHeadModel, batch: int) -> float:
    token = torch.zeros(batch, 1, dtype=torch.long, device=model.lm_head.weight.device)
    cache = InferenceParams(2, batch, seqlen_offset=1)

    def step() -> None:
        torch.argmax(model(token, inference_params=cache).logits, -1, out=token)

    return milliseconds_in_graph(step) if token.is_cuda else milliseconds(step, on_gpu=False, compiles=True)


@torch.no_grad()
def generation(device: str) -> Record:
    """Greedy decoding of one sequence with a stack of `nn.Mamba`, host work included."""
    size = SIZES[device]
    with torch.device(device):
        layers = (nn.Mamba(size.width) for _ in range(size.layers))
        model = LanguageModel(size.width, layers, size.vocabulary).to(size.dtype)
        token = torch.zeros(1, 1, dtype=torch.long)
    _, states = model(token)
    in_place = functools.partial(model, inplace=True)

    def speed(step: Callable[[Tensor], Tensor]) -> float:
        return 1000 / milliseconds(lambda: torch.argmax(step(token), -1, out=token), device == "cuda", compiles=True)

    speeds = dict(eager=speed(lambda token: in_place(token, states)[0]))
    if device == "cuda":
        speeds["graph"] = speed(nn.GraphedStep(in_place, states))
    listed = ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items())
    print(f"\nGeneration with {size.layers} nn.Mamba layers of {size.width}, tokens a second: {listed}", flush=True)
    return dict(tokens_per_second=speeds)
