"""mamba-ssm's `generate`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import as_number
from .._runtime.torch.graphs import CAPTURING
from ..nn import GraphedStep
from ._tensors import check_rank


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


class GenerationMixin:
    """For a model that is called as `MambaLMHeadModel` is."""

    @torch.no_grad()
    def generate(
        self: Any,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        *,
        repetition_penalty: float = 1.0,
        eos_token_id: int | None = None,
        teacher_outputs: Tensor | None = None,
        vocab_size: int | None = None,
        cg: bool = False,
        enable_timing: bool = False,
        streamer: Any = None,
    ) -> Any:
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
        cache = InferenceParams(max_length, len(input_ids))

        def next_logits(tokens: Tensor, states: Any = None) -> tuple[Tensor, Any]:
            return self(tokens, inference_params=cache, num_last_tokens=1).logits[:, -1, :vocab_size], states

        pieces, scores, step = [input_ids], [], None
        if streamer is not None:
            streamer.put(input_ids.cpu())
        for position in range(input_ids.shape[1], max_length):
            if cg and step is None and cache.seqlen_offset:
                step = GraphedStep(next_logits, cache.key_value_memory_dict)
            logits = step(pieces[-1]) if step else next_logits(pieces[-1])[0]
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
        sequences = torch.cat(pieces, dim=1)
        return Generated(sequences, tuple(scores) if output_scores else None) if return_dict_in_generate else sequences
