"""mamba-ssm's `generate`."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import as_number
from ..._runtime.torch.graphs import CAPTURING
from ...nn import GraphedStep
from .._tensors import check_rank


@dataclass
class InferenceParams:
    """The layers' states, by `layer_idx`, and how many tokens they have seen. The caller advances `seqlen_offset`."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size = max_seqlen, max_batch_size
        self.seqlen_offset = 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class Generated(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None

    def __getitem__(self, key: Any) -> Any:
        """By name too, as transformers' results are."""
        return self._asdict()[key] if isinstance(key, str) else tuple(self)[key]


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """A token for each row. A limit of 0 is none."""
    if top_k == 1:
        return logits.argmax(-1)
    ranked, tokens = (logits.float() / temperature).topk(
        min(top_k, logits.shape[-1]) if top_k > 0 else logits.shape[-1]
    )
    chances = ranked.softmax(-1)
    kept = chances >= min_p * chances[:, :1]
    if 0 < top_p < 1:
        kept &= chances.cumsum(-1) - chances < top_p
    with CAPTURING:
        return tokens.gather(1, torch.multinomial(chances * kept, 1))[:, 0]


def _penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


class DecodingGraphs:
    """A model's states, and a `GraphedStep` for each shape of the tokens that continue from them."""

    def __init__(self, model: Any, batch_size: int, max_seqlen: int, dtype: Any) -> None:
        like = next(model.parameters())
        self.max_batch_size, self.max_seqlen, self.device, self.dtype = batch_size, max_seqlen, like.device, dtype
        states = model.allocate_inference_cache(batch_size, max_seqlen, dtype)
        self._lengths = like.new_zeros(batch_size, dtype=torch.int32)
        self.inference_params = InferenceParams(max_seqlen, batch_size, 0, 0, states, self._lengths)
        self._steps: dict[Any, GraphedStep] = {}
        cache = replace(self.inference_params, seqlen_offset=1)  # the layers read the lengths on the device

        def logits(tokens: Tensor, positions: Tensor, states: Any) -> tuple[Tensor, Any]:
            """It is no method, since a cycle of references would keep the graphs' memory until a collection."""
            found = model(tokens, position_ids=positions, inference_params=cache, num_last_tokens=tokens.shape[1])
            return found.logits, states

        self._logits = logits

    def run(self, input_ids: Tensor, position_ids: Tensor, seqlen: int) -> Tensor:
        """The logits of tokens that follow `seqlen` others."""
        if seqlen + input_ids.shape[1] > self.max_seqlen:
            raise ValueError(f"there are {seqlen + input_ids.shape[1]} tokens; expected at most {self.max_seqlen}")
        self._lengths.fill_(seqlen)
        if input_ids.shape not in self._steps:
            self._steps[input_ids.shape] = GraphedStep(self._logits, self.inference_params.key_value_memory_dict)
        return self._steps[input_ids.shape](input_ids, position_ids)


def update_graph_cache(
    model: Any, cache: DecodingGraphs | None, batch_size: int, seqlen_og: int, max_seqlen: int,
    decoding_seqlens: Any = (1,), dtype: Any = None, n_warmups: int = 2,
) -> DecodingGraphs:  # fmt: skip
    """`cache` if it fits, and otherwise a new one. Its `run` captures each graph when it is first needed."""
    wanted = batch_size, next(model.parameters()).device, dtype
    if cache is None or (cache.max_batch_size, cache.device, cache.dtype) != wanted or cache.max_seqlen < max_seqlen:
        cache = DecodingGraphs(model, batch_size, max_seqlen, dtype)
    cache.inference_params.seqlen_offset = 0
    return cache


@torch.no_grad()
def decode(
    input_ids: Tensor, model: Any, max_length: int, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0,
    temperature: float = 1.0, repetition_penalty: float = 1.0, eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None, vocab_size: int | None = None, cg: bool = False, enable_timing: bool = False,
    output_scores: bool = False, streamer: Any = None,
) -> Generated:  # fmt: skip
    """Continues each prompt to `max_length` tokens in all, or until every row's last token is `eos_token_id`.

    With `cg`, a GPU runs each step as a CUDA graph. `enable_timing` is accepted, and prints nothing.
    """
    check_rank("input_ids", input_ids, "batch, time")
    if input_ids.shape[1] == 0:
        raise ValueError("input_ids has no tokens; expected a prompt of at least one")
    if top_k != 1 and not as_number("temperature", temperature) > 0:
        raise ValueError(f"temperature is {temperature}; expected a positive number, or top_k=1")
    for name, value in dict(top_p=top_p, min_p=min_p).items():
        if not 0 <= as_number(name, value) <= 1:
            raise ValueError(f"{name} is {value}; expected 0 to 1")
    graphs = update_graph_cache(model, None, len(input_ids), input_ids.shape[1], max_length) if cg else None
    cache = graphs.inference_params if graphs else InferenceParams(max_length, len(input_ids))

    def next_logits(tokens: Tensor) -> Tensor:
        positions = torch.full_like(tokens, cache.seqlen_offset) if cache.seqlen_offset else None
        if graphs and positions is not None:
            return graphs.run(tokens, positions, cache.seqlen_offset)
        return model(tokens, position_ids=positions, inference_params=cache, num_last_tokens=1).logits

    pieces, scores = [input_ids], []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    for position in range(input_ids.shape[1], max_length):
        logits = next_logits(pieces[-1])[:, -1, :vocab_size]
        cache.seqlen_offset = position
        if output_scores:
            scores.append(logits)
        if repetition_penalty != 1:
            logits = _penalised(logits, torch.cat(pieces, dim=1), repetition_penalty)

        if teacher_outputs is not None and position < teacher_outputs.shape[1]:
            tokens = teacher_outputs[:, position]
        else:
            tokens = sample(logits, top_k, top_p, min_p, temperature)
        pieces.append(tokens[:, None])
        if streamer is not None:
            streamer.put(pieces[-1].cpu())
        if eos_token_id is not None and (tokens == eos_token_id).all():
            break
    if streamer is not None:
        streamer.end()
    return Generated(torch.cat(pieces, dim=1), tuple(scores) if output_scores else None)


class GenerationMixin:
    """For a model that is called as `MambaLMHeadModel` is."""

    def generate(
        self, input_ids: Tensor, max_length: int, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0,
        temperature: float = 1.0, return_dict_in_generate: bool = False, output_scores: bool = False, **keywords: Any,
    ) -> Any:  # fmt: skip
        """`decode`, whose other keywords it takes. It returns the sequences alone, unless `return_dict_in_generate`."""
        sampling = top_k, top_p, min_p, temperature
        found = decode(input_ids, self, max_length, *sampling, output_scores=output_scores, **keywords)
        return found if return_dict_in_generate else found.sequences
