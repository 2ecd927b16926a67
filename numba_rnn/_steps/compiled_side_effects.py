"""Under torch.compile a step is followed once and never called, so a Python counter in it would not show.

But Dynamo reports each change of a Python object. Those of objects that are older than the step are noted here.
"""

import functools
from typing import Any

from .callers import is_ours
from .graph import known_when_compiling


class _Watch:
    """Of one step."""

    counts = False


_watch = [_Watch()]


@known_when_compiling
def start_watching() -> None:
    _note_changes()
    _follow_default_lists()
    _watch[0] = _Watch()


@known_when_compiling
def has_counted() -> bool:
    """Whether the step has changed a number, a collection or an iterator that outlasts it."""
    return _watch[0].counts


@functools.cache
def _note_changes() -> None:
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable, SymNodeVariable
    from torch._dynamo.variables.base import MutationType

    start, store_attr, mutation = MutationType.__init__, SideEffects.store_attr, SideEffects.mutation

    def dated(self: Any, *arguments: Any, **keywords: Any) -> None:
        start(self, *arguments, **keywords)
        self.made_in = _watch[0] if self.scope else None  # scope 0 is all that was there before compiling

    def note(effects: Any, changed: Any, by_torch_too: bool) -> None:
        frame = effects.output_graph_weakref().current_tx
        is_torch = str(frame.f_globals.get("__name__")).startswith("torch.")
        if not is_ours(frame.f_code) and (by_torch_too or not is_torch):
            _watch[0].counts |= getattr(changed.mutation_type, "made_in", None) is not _watch[0]

    def noting_store(self: Any, item: Any, name: str, value: Any, *arguments: Any, **keywords: Any) -> Any:
        is_constant = type(value) is ConstantVariable and isinstance(value.value, int | float)
        if is_constant or type(value) in (SymNodeVariable, NumpyNdarrayVariable):
            note(self, item, by_torch_too=True)  # a module sets its attributes in torch's code
        return store_attr(self, item, name, value, *arguments, **keywords)

    def noting_mutation(self: Any, var: Any) -> Any:
        note(self, var, by_torch_too=False)
        return mutation(self, var)

    for owner, name, patched in (
        (MutationType, "__init__", dated),
        (SideEffects, "store_attr", noting_store),
        (SideEffects, "mutation", noting_mutation),
    ):
        setattr(owner, name, patched)


@functools.cache
def _follow_default_lists() -> None:
    """An older Dynamo takes a list that is a default argument for a constant, and changes a new copy at each call."""
    from torch._dynamo import config
    from torch._dynamo.variables import functions

    if not getattr(config, "skip_guards_on_constant_func_defaults", False):
        return
    bind = functions.bind_args_cached

    def following(function: Any, *arguments: Any) -> Any:
        if not any(isinstance(each, list | set | tuple) for each in function.__defaults__ or ()):
            return bind(function, *arguments)
        with config.patch(skip_guards_on_constant_func_defaults=False):
            return bind(function, *arguments)

    functions.bind_args_cached = following  # type: ignore[assignment]
