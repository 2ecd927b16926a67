"""`numba-rnn bench models`: whole models, rather than single ops."""

import contextlib
import gc
import importlib.util
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import nn
from .._core.optional import require
from ..compat.transformers import patch
from .language_model import LanguageModel
from .measure import milliseconds

Record = dict[str, Any]
LOGITS_LIMIT, NEW_TOKENS = 1e-4, 20
STEPS = 1000
LENGTHS = range(16, 144)  # of the run that looks for growing memory


class Size(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    batch: int
    length: int
    dtype: torch.dtype


SIZES = {"cuda": Size(768, 24, 50280, 8, 2048, torch.bfloat16), "cpu": Size(128, 4, 1024, 4, 256, torch.float32)}


def run(device: str) -> Record:
    record = dict(generation=generation(device), memory_growth=memory_growth(device))
    if importlib.util.find_spec("transformers"):
        return record | dict(transformers=hugging_face(device))
    print('\ntransformers is not installed, so its model is left out. Run: pip install ".[transformers]"')
    return record


def hugging_face(device: str) -> Record:
    """A `MambaForCausalLM` with random weights, with and without the patch."""
    import transformers

    size = SIZES[device]
    print(
        f"\ntransformers {transformers.__version__} MambaForCausalLM, {size.layers} layers of {size.width}", flush=True
    )
    shape: Any = dict(hidden_size=size.width, num_hidden_layers=size.layers, vocab_size=size.vocabulary)
    torch.manual_seed(0)  # the same weights, whatever ran before
    with torch.device(device):
        model: Any = transformers.MambaForCausalLM(transformers.MambaConfig(**shape))
        tokens = torch.randint(size.vocabulary, (size.batch, size.length))
    record = dict(version=transformers.__version__) | _agreement(model.eval(), tokens[:2, :64])
    if not record["accurate"]:
        print("  MISMATCH, so not timed")
        return record

    model = model.to(size.dtype).train()
    length = 2 * size.length
    unpatched = None
    while unpatched is None and length > 1:
        length //= 2
        with contextlib.suppress(torch.OutOfMemoryError):
            unpatched = _training_step(model, tokens[:, :length], patched=False)
    steps = [unpatched] if unpatched else []
    steps += [_training_step(model, tokens[:, :each], patched=True) for each in sorted({length, size.length})]
    if unpatched:
        print(f"  patched is {unpatched['ms'] / steps[1]['ms']:.3g} times as fast at length {length}")
    return record | dict(dtype=str(size.dtype).removeprefix("torch."), batch=size.batch, training_steps=steps)


@torch.no_grad()
def _agreement(model: Any, prompt: Tensor) -> Record:
    """A deep random model amplifies rounding a thousandfold, so that noise is shown beside the difference."""

    def results() -> tuple[Tensor, Tensor]:
        options = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        return model(prompt).logits, model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, expected_tokens = results()
        nudged = model(inputs_embeds=model.get_input_embeddings()(prompt) * (1 + 2**-23)).logits
        with patch():
            logits, tokens = results()
    error, noise = (((each - expected).norm() / expected.norm()).item() for each in (logits, nudged))
    same = tokens.equal(expected_tokens)
    verdict = f"{NEW_TOKENS} greedy tokens {'agree' if same else 'DIFFER'}"
    print(f"  rounding    a change in the last bit of its input moves the unpatched logits by {noise:.1e}")
    print(f"  in float32  logits differ by {error:.1e}, limit {LOGITS_LIMIT:.0e}; {verdict}")
    accurate = error <= LOGITS_LIMIT and same
    return dict(accurate=accurate, logits_error=error, logits_noise=noise, same_greedy_tokens=same)


def _training_step(model: Any, tokens: Tensor, patched: bool) -> Record:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()

    gc.collect()  # an attempt that ran out of memory may still hold its tensors
    if tokens.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with patch() if patched else contextlib.nullcontext():
        ms = milliseconds(step, tokens.is_cuda, compiles=patched or not tokens.is_cuda)
    peak = torch.cuda.max_memory_allocated() / 2**20 if tokens.is_cuda else None
    memory = f", {peak:,.0f} MiB" if peak else ""
    print(
        f"  {'patched' if patched else 'unpatched':11} {ms:,.1f} ms a step at {tuple(tokens.shape)}{memory}", flush=True
    )
    return dict(patched=patched, length=tokens.shape[1], ms=ms, peak_mib=peak)


@torch.no_grad()
def generation(device: str) -> Record:
    """Greedy decoding of one sequence with a stack of `nn.Mamba`."""
    size = SIZES[device]
    with torch.device(device):
        layers = (nn.Mamba(size.width) for _ in range(size.layers))
        model = LanguageModel(size.width, layers, size.vocabulary).to(size.dtype)
        token = torch.zeros(1, 1, dtype=torch.long)
    _, states = model(token)

    def step() -> None:
        logits, new_states = model(token, states)
        token.copy_(logits.argmax(-1))
        for kept, new in zip(states, new_states, strict=True):
            for part, value in zip(kept, new, strict=True):
                part.copy_(value)

    speeds = dict(eager=1000 / milliseconds(step, device == "cuda", compiles=True))
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        speeds["graph"] = 1000 / milliseconds(graph.replay, on_gpu=True)
    listed = ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items())
    print(f"\nGeneration with {size.layers} nn.Mamba layers of {size.width}, tokens a second: {listed}", flush=True)
    return dict(tokens_per_second=speeds)


def memory_growth(device: str) -> Record:
    """Trains one layer of each kind on random lengths, once the caches have seen them and the allocators settled."""
    with torch.device(device):
        model = LanguageModel(32, (getattr(nn, name)(32) for name in nn.__all__ if name != "GraphedStep"))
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
