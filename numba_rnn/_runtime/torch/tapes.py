"""A *tape* holds the allocations and launches of some GPU passes, to be made again on other tensors.

Each tensor has a *slot*: first those that are given, and then those that the passes allocate.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._core.checks import Spec
from ..libraries import GpuLibrary
from . import private
from .libraries import strided

Tensors = Sequence[torch.Tensor | None]


class _Pass(NamedTuple):
    layouts: list[Any]  # of the slots that are allocated just before it
    zeroed: list[int]
    replay: Any  # whose pointers name slots
    freed: list[int]  # after it


class Tape(NamedTuple):
    passes: list[_Pass]
    results: list[tuple[int, Any] | None]  # each one's slot, and unless it is the whole, what `as_strided` takes
    library: GpuLibrary

    def run(self, addresses: list[int]) -> list[Any]:
        empty, stream = private.empty_on_current_device, self.library.stream()
        slots: list[Any] = [None] * len(addresses)
        for layouts, zeroed, replay, freed in self.passes:
            slots += [empty(*layout) for layout in layouts]
            addresses += [tensor.data_ptr() for tensor in slots[len(addresses) :]]
            for slot in zeroed:
                slots[slot].zero_()
            replay.run(addresses, stream)
            for slot in freed:
                slots[slot] = None
        return [each and (slots[each[0]].as_strided(*each[1]) if each[1] else slots[each[0]]) for each in self.results]


@GpuLibrary.register
class Recorder:
    """Stands in for a library, in code that only takes views, allocates with it, and runs passes with `execute`.

    A pass has no replay until its second time, so a shape that never returns leaves no tape.
    """

    def __init__(self, library: GpuLibrary, given: Tensors) -> None:
        self._library, self._given = library, len(given)
        self._slots = list(given)  # all stay alive, so that no two share an address
        self._specs: list[tuple[Spec, bool]] = []
        self._replays: list[tuple[Any, Tensors, int]] = []  # with their arrays, and how many slots there were
        self.is_spoilt = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def plain(self, array: torch.Tensor) -> Any:
        self.is_spoilt, self._slots = True, []
        return self._library.plain(array)

    def empty(self, spec: Spec, zeroed: bool = False) -> torch.Tensor:
        tensor = self._library.empty(spec, zeroed)
        if not self.is_spoilt:
            self._specs.append((spec, zeroed))
            self._slots.append(tensor)
        return tensor

    def replay(self, replay: Any, arrays: Tensors) -> None:
        self._library.replay(replay, arrays)
        if not self.is_spoilt:
            self._replays.append((replay, arrays, len(self._slots)))

    def tape(self, results: Tensors) -> Tape | None:
        """None unless all that was launched and returned lies in known slots."""
        if self.is_spoilt or not self._replays or self._replays[-1][2] < len(self._slots):
            return None
        try:
            replays = [
                replay.with_sources(lambda i, own=arrays: self._place(own[i])) for replay, arrays, _ in self._replays
            ]
            described = [None if each is None else self._described(each) for each in results]
        except LookupError:
            return None
        last_use = {slot: n for n, replay in enumerate(replays) for slot in replay.sources()}
        kept = {each[0] for each in described if each}
        passes, first = [], self._given
        for n, (replay, (*_, end)) in enumerate(zip(replays, self._replays, strict=True)):
            specs = self._specs[first - self._given : end - self._given]
            zeroed = [slot for slot, (_, is_zeroed) in enumerate(specs, first) if is_zeroed]
            freed = [slot for slot in range(self._given, end) if last_use.get(slot, n) == n and slot not in kept]
            passes.append(_Pass([strided(spec) for spec, _ in specs], zeroed, replay, freed))
            first = end
        return Tape(passes, described, self._library)

    def _place(self, tensor: Any) -> tuple[int, int]:
        """Its slot, and its offset there in bytes."""
        address = tensor.data_ptr()
        owners = [slot for slot, each in enumerate(self._slots) if each is tensor]
        owners = owners or [slot for slot, each in enumerate(self._slots) if _spans(each, address)]
        if len(owners) != 1:
            raise LookupError
        return owners[0], address - self._slots[owners[0]].data_ptr()  # type: ignore[union-attr]

    def _described(self, result: torch.Tensor) -> tuple[int, Any]:
        slot, offset = self._place(result)
        if slot < self._given:
            raise LookupError
        return slot, None if self._slots[slot] is result else (result.shape, result.stride(), offset // result.itemsize)


def _spans(tensor: torch.Tensor | None, address: int) -> bool:
    if tensor is None or not tensor.numel():
        return False
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 0 <= address - tensor.data_ptr() <= last * tensor.itemsize
