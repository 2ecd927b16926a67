"""Captures a CUDA graph, and notices when the modules that it reads have changed."""

import contextlib
import functools
import gc
import itertools
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import private

# Held during a capture, when torch lets no other thread draw random numbers on that GPU.
CAPTURING = threading.RLock()


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """If the garbage collector freed an older graph, the capture would fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def capture() -> Iterator[torch.cuda.CUDAGraph]:
    """As `torch.cuda.graph`, but other threads may use the GPU meanwhile, and a failure leaves torch usable."""
    device = torch.cuda.current_device()
    with CAPTURING, _without_collector():
        torch.cuda.current_stream().synchronize()
        torch.cuda.empty_cache()  # nothing else frees the memory of graphs that are gone
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with torch.cuda.stream(_stream(device)):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error names the cause
                    _end(graph, device, pool)
                raise
            _end(graph, device, pool)


def _end(graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch has left its allocator and its generator capturing. Only a whole capture resets the generator.
        with contextlib.suppress(RuntimeError):
            private.abandon_pool(device, pool)
        whole = torch.cuda.CUDAGraph()
        whole.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        whole.capture_end()
        raise


class ModulesRead:
    """A graph holds the addresses of the weights that it reads, and the path that each module took."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._tensors: list[dict[str, Any]] = []
        self._children: list[dict[str, Any]] = []
        self._seen = self._now()

    @contextlib.contextmanager
    def noting(self, function: Any) -> Iterator[None]:
        """A function is opaque, but it reaches every weight and every child through `Module.__getattr__`."""
        found = {id(function): function} if isinstance(function, nn.Module) else {}
        original = nn.Module.__getattr__
        thread = threading.get_ident()

        def noted(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == thread:
                found[id(module)] = module
            return original(module, name)

        nn.Module.__getattr__ = noted  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__getattr__ = original  # type: ignore[method-assign]
        self._modules = list({id(each): each for module in found.values() for each in module.modules()}.values())
        self._tensors = [each for module in self._modules for each in (module._parameters, module._buffers) if each]
        self._children = [module._modules for module in self._modules if module._modules]
        self._seen = self._now()

    def _now(self) -> tuple[list[Any], ...]:
        """This runs before every token, so its loops are those of `map`."""
        tensors = itertools.chain.from_iterable(map(dict.values, self._tensors))
        present = filter(functools.partial(operator.is_not, None), tensors)
        children = itertools.chain.from_iterable(map(dict.values, self._children))
        modes = map(operator.attrgetter("training"), self._modules)
        return list(map(torch.Tensor.data_ptr, present)), list(children), list(modes)

    def have_changed(self) -> bool:
        return self._now() != self._seen
