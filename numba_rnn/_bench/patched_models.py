"""The part of `numba-rnn bench models` that patches transformers' models, which have random weights."""

import contextlib
import time
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..compat.transformers import patch
from . import models
from .accuracy import deviation, worst
from .measure import Case, milliseconds_in_graph
from .models import Record, report_step, training_step

NEW_TOKENS = 20
TIMED_TOKENS = 100


class Model(NamedTuple):
    family: str
    settings: dict[str, Any]
    batch: tuple[int, int]
    generates: bool = False


def _qwen(layers: int, width: int, mlp: int, heads: int, size: int = 128) -> dict[str, Any]:
    linear = dict(linear_num_key_heads=min(heads, 16), linear_num_value_heads=heads)
    linear |= dict(linear_key_head_dim=size, linear_value_head_dim=size)
    sizes = dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=mlp, head_dim=2 * size)
    return dict(sizes | linear, num_attention_heads=8, num_key_value_heads=2, tie_word_embeddings=True)


def _mamba2(layers: int, width: int) -> dict[str, Any]:
    return dict(num_hidden_layers=layers, hidden_size=width, num_heads=width // 32, n_groups=1)


def models_for(device: str) -> dict[str, Model]:
    """By their keys in the report."""
    size = models.SIZES[device]
    mamba = dict(hidden_size=size.width, num_hidden_layers=size.layers, vocab_size=size.vocabulary)
    found = dict(transformers=Model("Mamba", mamba, (size.batch, size.length), generates=True))
    if size != models.FULL_SIZE:
        qwen = _qwen(4, size.width, size.width, heads=2, size=32) | dict(vocab_size=size.vocabulary)
        return found | dict(qwen3_5=Model("Qwen3_5", qwen, (size.batch, size.length)))
    words, batch = dict(vocab_size=32000), (4, 4096)
    return found | dict(
        qwen3_5=Model("Qwen3_5", _qwen(24, 1024, 3584, 16) | words, batch, generates=True),
        wide_qwen3_5=Model("Qwen3_5", _qwen(8, 2560, 9216, 32) | words, batch),
        mamba2=Model("Mamba2", _mamba2(24, 768) | words, batch, generates=True),
        large_mamba2=Model("Mamba2", _mamba2(48, 1536) | words, batch),
    )


def run(device: str) -> Record:
    return {key: measured(model, device) for key, model in models_for(device).items()}


def built(description: Model, device: str) -> tuple[Any, Tensor]:
    kind = getattr(transformers, f"{description.family}ForCausalLM")
    torch.manual_seed(0)  # the same weights, whatever ran before
    with torch.device(device):
        model = kind(kind.config_class(**description.settings))
        return model, torch.randint(model.config.vocab_size, description.batch)


def measured(description: Model, device: str) -> Record:
    model, tokens = built(description, device)
    sizes = f"{model.config.num_hidden_layers} layers of {model.config.hidden_size}"
    print(f"\ntransformers {transformers.__version__} {type(model).__name__}, {sizes}", flush=True)
    record = dict(version=transformers.__version__) | _agreement(model.eval(), tokens[:2, :64])
    if not record["accurate"]:
        print("  MISMATCH, so not timed")
        return record

    dtype = models.SIZES[device].dtype
    model = model.to(dtype).train()
    # On a GPU, transformers' own torch code is no rival: its users install mamba-ssm or fla.
    steps = [_patched_step(model, tokens, patched) for patched in ([True] if device == "cuda" else [False, True])]
    record |= dict(dtype=str(dtype).removeprefix("torch."), batch=len(tokens), training_steps=steps)
    with patch():
        if device == "cuda":
            record["mixer_ms"] = mixer_milliseconds(model, tokens)
            print(f"  a mixer     {record['mixer_ms']:#.3g} ms with backward, from a CUDA graph", flush=True)
        if description.generates:
            caches = ("dynamic", "static") if device == "cuda" else ("dynamic",)
            record["token_ms"] = {cache: token_milliseconds(model.eval(), tokens[:1, :16], cache) for cache in caches}
            print(
                "  a token    ",
                ", ".join(f"{ms:#.3g} ms with a {cache} cache" for cache, ms in record["token_ms"].items()),
            )
    return record


def _mixers(model: Any) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "conv1d")]


def mixer_case(model: Any, tokens: Tensor) -> Case:
    mixer, x = _mixers(model)[0], torch.randn_like(model.get_input_embeddings()(tokens))
    return Case(lambda x, **_: mixer(x), dict(x=x.requires_grad_(), **dict(mixer.named_parameters())))


def mixer_milliseconds(model: Any, tokens: Tensor) -> float:
    return milliseconds_in_graph(mixer_case(model, tokens).with_backward)


def token_milliseconds(model: Any, prompt: Tensor, cache: str) -> float:
    """Of `generate`, host work included: the median time between the tokens of a warm call."""
    times: list[float] = []

    def note(tokens: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    options: Record = dict(max_new_tokens=TIMED_TOKENS, eos_token_id=None, do_sample=False, logits_processor=[note])
    options |= dict(cache_implementation="static") if cache == "static" else {}
    for _ in range(2):
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return 1000 * torch.tensor(times[-TIMED_TOKENS:], dtype=torch.float64).diff().median().item()


@torch.no_grad()
def _agreement(model: Any, prompt: Tensor) -> Record:
    """Judges each layer on the unpatched model's own input to it, and the greedy text.

    The logits are only shown. A deep random model amplifies rounding a thousandfold, so that even its float64 logits
    differ from the unpatched ones by more than the patched ones do.
    """

    def results() -> tuple[Tensor, Tensor]:
        options = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        return model(prompt).logits, model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        calls = _mixer_calls(model, prompt)
        expected, expected_tokens = results()
        nudged = model(inputs_embeds=model.get_input_embeddings()(prompt) * (1 + 2**-23)).logits
        with patch():
            logits, tokens = results()
            found = worst([deviation(f"layer {i}", mixer(x), y, "float32") for i, (mixer, x, y) in enumerate(calls)])
    error, noise = (((each - expected).norm() / expected.norm()).item() for each in (logits, nudged))
    same = tokens.equal(expected_tokens)
    print(f"  in float32  worst is {found}; {NEW_TOKENS} greedy tokens {'agree' if same else 'DIFFER'}")
    print(f"  logits      differ by {error:.1e}; a change in the input's last bit moves them by {noise:.1e}")
    return dict(accurate=found.passes and same, logits_error=error, logits_noise=noise, same_greedy_tokens=same)


def _mixer_calls(model: Any, prompt: Tensor) -> list[tuple[Any, Tensor, Tensor]]:
    """Each layer's mixer, with its input and its output."""
    calls: list[Any] = []

    def note(mixer: Any, arguments: Any, keywords: Any, y: Tensor) -> None:
        calls.append((mixer, arguments[0] if arguments else keywords["hidden_states"], y))

    with contextlib.ExitStack() as hooks:
        for mixer in _mixers(model):
            hooks.enter_context(mixer.register_forward_hook(note, with_kwargs=True))
        model(prompt)
    return calls


def _patched_step(model: Any, tokens: Tensor, patched: bool) -> Record:
    with patch() if patched else contextlib.nullcontext():
        ms, peak = training_step(model, lambda: model(tokens, labels=tokens, use_cache=False).loss, tokens.is_cuda)
    report_step("patched" if patched else "unpatched", ms, peak, tokens)
    resident = 3 * sum(each.nbytes for each in model.parameters()) / 2**20  # the weights, and AdamW's two moments
    return dict(patched=patched, length=tokens.shape[1], ms=ms, peak_mib=peak and peak + resident)
