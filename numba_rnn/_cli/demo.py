"""`numba-rnn demo`: trains a byte-level language model, scores it on held-out text, and samples from it."""

import argparse
import functools
import math
import os
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import nn as layers
from .._bench import system
from .._bench.language_model import LanguageModel
from .._core.optional import require
from . import text
from .main import MODELS

WIDTH = 64
LAYERS = 2
BATCH = 16
CONTEXT = 128
LEARNING_RATE = 1.2e-2
TEMPERATURE = 0.7
SCORED_AT_ONCE = 4096
SMALLER = dict(Mamba2=dict(d_state=32, headdim=32), GatedDeltaNet=dict(head_dim=32, num_heads=2, expand_v=1))
SMALLER |= dict(Mamba3=SMALLER["Mamba2"], RWKV7=dict(head_dim=32, rank=16))


def train(model: LanguageModel, tokens: Tensor, steps: int) -> float:
    """Trains on random windows, and returns tokens a second, leaving out a first pass that compiles the kernels."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    warm_up = max(steps // 20, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps))
    windows = tokens.unfold(0, CONTEXT + 1, 1)

    def backward_pass() -> Tensor:
        batch = windows[torch.randint(len(windows), (BATCH,), device=tokens.device)].long()
        loss = functional.cross_entropy(model(batch[:, :-1])[0].flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        return loss.detach()

    print("Compiling the kernels, or loading them from the cache...", flush=True)
    backward_pass().item()
    began = time.perf_counter()
    progress = require("tqdm", "numba-rnn demo").trange(steps, desc="Training", unit="step", mininterval=0.5)
    for step in progress:
        loss = backward_pass()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 20 == 0 or step == steps - 1:
            progress.set_postfix_str(f"{loss.item() / math.log(2):.2f} bits per byte", refresh=False)
    return steps * BATCH * CONTEXT / (time.perf_counter() - began)


@torch.no_grad()
def bits_per_byte(model: LanguageModel, tokens: Tensor) -> float:
    """The cost of every token after the first, read as one sequence in pieces."""
    total, states = 0.0, None
    for given, wanted in zip(tokens[:-1].split(SCORED_AT_ONCE), tokens[1:].split(SCORED_AT_ONCE), strict=True):
        logits, states = model(given[None].long(), states)
        total += functional.cross_entropy(logits[0], wanted.long(), reduction="sum").item()
    return total / (len(tokens) - 1) / math.log(2)


@torch.no_grad()
def generate(model: LanguageModel, prompt: Tensor, count: int) -> bytes:
    """Samples token by token. After the prompt the model sees only the last token and its carried state."""
    logits, states = model(prompt[None].long())
    step = layers.GraphedStep(functools.partial(model, inplace=True), states)
    sampled = bytearray()
    for _ in range(count):
        token = torch.multinomial((logits[:, -1] / TEMPERATURE).softmax(-1), 1)
        sampled.append(int(token))
        logits = step(token)
    return bytes(sampled)


def run(options: argparse.Namespace) -> int:
    content = text.read(options.text_file)
    device = system.torch_device(options.device)
    require("tqdm", "numba-rnn demo")

    def as_tokens(values: bytes) -> Tensor:
        return torch.frombuffer(bytearray(values), dtype=torch.uint8).to(device)

    torch.manual_seed(options.seed % 2**64)
    name = MODELS[options.model]
    model = LanguageModel(WIDTH, (getattr(layers, name)(WIDTH, **SMALLER.get(name, {})) for _ in range(LAYERS))).to(
        device
    )
    tokens = as_tokens(content)
    cut = len(content) - len(content) // 10
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"Text: {options.text_file or 'Python help topics'}, {len(content):,} bytes; the last tenth is held out")
    print(f"Model: {LAYERS} {name} layers, {sum(p.numel() for p in model.parameters()):,} parameters, on {hardware}")

    speed = train(model, tokens[:cut], options.steps)
    print(f"Held out: {bits_per_byte(model, tokens[cut - 1 :]):.3f} bits per byte")
    print(f"Training: {speed:,.0f} tokens a second", flush=True)
    if options.generate:
        prompt = os.fsencode(options.prompt) if options.prompt else content[cut : cut + 64]
        sample = generate(model, as_tokens(prompt), options.generate)
        print(f"\nThe prompt, then {options.generate} bytes sampled one by one:\n\n{text.printable(prompt + sample)}")
    return 0
