"""The host's side of the form that keeps the state on the chip: one call's plan, its arrays, and its walks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core.dtypes import name_of
from ..._core.sequences import Sequences
from ..._cuda.language import Array, Device
from ..._cuda.language.matrix import stored_type
from ..._cuda.language.tma import is_mappable
from ..._cuda.language.views import in_vectors, permuted, sliced, unflattened
from ..._cuda.tiles.accumulators import TILE
from ..._cuda.tiles.group import WARPS
from ..._cuda.tiles.indices import ceil_div
from ..._cuda.tiles.operands import VECTOR, TileType
from . import transitions
from .factors import factors_kernel
from .fused.roles import BANDS, PREPARERS, FusedVariant
from .fused.walk import fused_walk_kernel
from .key_scores import Decayed, key_scores_kernel
from .plan import Variant
from .prepared import MOST_MULTIPROCESSORS, Prepared, Shape, prepared_specs
from .problem import Problem, Rule
from .scores import Scoring, scores_kernel
from .segments import Undecayed, Walk
from .walk import WalkVariant, walk_kernel


class Heads(NamedTuple):
    """Adjacent heads: whole groups, or part of one. `shares` are those of the gradients of q and k."""

    heads: range
    key_heads: range
    shares: range


class Plan(NamedTuple):
    """What a call's shapes and its card decide, before anything is launched."""

    shape: Shape
    variant: Variant
    fuses: bool
    tma: bool  # whether the kernels that can, copy by TMA
    span: int | None  # of a segment, if time is split


def plan_of(device: Device, rule: Rule, problem: Problem, sequences: Sequences, operands: Sequence[Array]) -> Plan:
    """`operands` are the caller's arrays that tiles go to or from."""
    batch, time, key_heads, keys = problem.k.shape
    heads, values = problem.v.shape[2:]
    shape = Shape(batch, time, key_heads, keys, heads, values, rule.delta, problem.key_gates is not None)
    given = [each for each in (*operands, problem.erase) if each is not None]
    tile_type = TileType.of_states(device, problem.dtype, given, warpgroup=True)
    fuses = tile_type.warpgroup and shape.suits_fused_kernels(problem.dtype)
    tiles = ceil_div(keys, TILE), ceil_div(values, TILE)
    options = rule.delta, shape.per_key, problem.skip is not None, problem.erase is not None, rule.erase_first
    variant = Variant(tile_type._replace(roles=fuses), device.shared_bytes, *tiles, *options)
    mappable = all(is_mappable(each, device.address(each)) for each in given)
    tma = tile_type.warpgroup and tile_type.aligned and mappable and not sequences.reverse
    may_split = not rule.delta or keys <= transitions.MOST_KEYS
    span = transitions.span_of(min(device.multiprocessors, MOST_MULTIPROCESSORS), sequences, batch, shape.bands)
    return Plan(shape, variant, fuses, tma, span if may_split else None)


class Pass:
    """One call's launches. `saved` is `Prepared`, or holds None where nothing is kept."""

    def __init__(
        self, device: Device, rule: Rule, problem: Problem, sequences: Sequences, plan: Plan, saved: Any
    ) -> None:
        self.device, self.rule, self.problem, self.sequences, self.plan = device, rule, problem, sequences, plan
        self.shape, self.variant = plan.shape, plan.variant
        self.copying_variant = plan.variant._replace(tile_type=plan.variant.tile_type._replace(tma=plan.tma))
        self.count = sequences.chunks(TILE)
        self.stored = stored_type(self.variant.tile_type.operand)
        self.no_tiles = device.scratch((0, 0, 0, 0), self.stored)
        self.no_state = device.scratch((0, 0, 0, 0), "float32")
        self.keeps = saved[0] is not None
        self.prepared = prepared = self._completed(Prepared(*saved) if self.keeps else None)
        self.factors, self.scores, mixings, inverses = (permuted(device, each, 0, 2, 1, 3) for each in prepared[:4])
        self.mixings = mixings if self.variant.premixed else self.scores
        self.inverses = inverses if rule.delta else None
        queries, keys, erase_keys = prepared[4:7] if self.variant.per_key else (problem.q, problem.k, None)
        self.rows = Decayed(queries, keys, erase_keys if rule.delta else None)
        self.undecayed = Undecayed(problem.q, problem.k, problem.erase, problem.key_gates)
        self.gates_aligned = in_vectors(device, VECTOR, problem.key_gates)

    def _completed(self, saved: Prepared | None) -> Prepared:
        """With scratch for what is not kept. The fused kernels need no tiles, and only backward needs the scores."""
        specs = prepared_specs(self.shape, self.sequences, self.stored)
        unneeded: tuple[str, ...] = ("scores", "mixings", "inverses") if self.plan.fuses else ()
        unneeded += ("scores",) * (self.variant.premixed and not self.keeps)

        def complete(name: str) -> Array:
            spec, kept = getattr(specs, name), getattr(saved, name, None)
            if name in unneeded:
                return self.no_tiles
            return (
                kept if kept is not None and kept.shape == spec.shape else self.device.scratch(spec.shape, spec.dtype)
            )

        return Prepared(*map(complete, Prepared._fields))

    def prepare(self) -> None:
        device, rule, problem, sequences = self.device, self.rule, self.problem, self.sequences
        each_head = self.count * self.shape.heads
        self.by_warps(factors_kernel, rule, each_head, problem.gates, self.factors, sequences, problem.scale)
        results = self.factors, self.scores, self.mixings, self.inverses
        scoring = Scoring(problem.q, problem.k, *results, problem.scale, rule.normalize)
        if self.variant.per_key:
            arguments = scoring, self.undecayed, self.rows, sequences
            device.launch(key_scores_kernel, (self.variant, self.gates_aligned), each_head, WARPS, *arguments)
        elif not self.plan.fuses:
            device.launch(scores_kernel, self.variant, self.count * self.mixings.shape[2], WARPS, scoring, sequences)

    def by_warps(self, kernel: Any, variant: Any, warps: int, *arguments: Any) -> None:
        self.device.launch(kernel, variant, ceil_div(warps, WARPS), WARPS, *arguments)

    def of(self, array: Array, heads: range, axis: int = 2) -> Array:
        is_absent = array is None or not array.shape[0]
        return array if is_absent else sliced(self.device, array, axis, heads.start, heads.stop)

    def _for_each_segment(self, room: Array, rows: int, columns: int) -> Array:
        """(segments, rows, heads, columns), in that flat room if it is large enough."""
        device, shape = self.device, (self.sequences.chunks(self.plan.span or 1), self.shape.heads, rows, columns)
        size = shape[0] * shape[1] * rows * columns
        room = room if room.size >= size else device.scratch((size,), name_of(room.dtype))
        return permuted(device, unflattened(device, room, 0, *shape), 0, 2, 1, 3)

    def walk_of(self, values: Array, start: Array, finish: Array, back: bool = False) -> Walk:
        """A walk of all heads that stores nothing but its last state. `start` and `finish` may be None."""
        shape, variant, span = self.shape, self.variant, self.plan.span
        carried, matrices = self.no_state, self.no_tiles
        if span:
            room = self.no_state if back else self.prepared.carried
            carried = self._for_each_segment(room, shape.values, variant.key_tiles * TILE)
        if span and self.rule.delta:
            columns = variant.parts * variant.key_tiles * TILE
            matrices = self._for_each_segment(self.prepared.transitions, shape.keys, columns)
        start, finish = (
            self.no_state if end is None else permuted(self.device, end, 0, 3, 1, 2) for end in (start, finish)
        )
        return Walk(
            *self.rows,
            undecayed=self.undecayed if variant.per_key and variant.delta else None,
            values=values,
            z=None,
            skip=self.problem.skip,
            factors=self.factors,
            mixings=None if self.plan.fuses else self.mixings,
            inverses=None if self.plan.fuses else self.inverses,
            start=start,
            finish=finish,
            carried=carried,
            states=self.no_tiles,
            transitions=matrices,
            out=self.no_tiles,
            reads=False,
            summarises=False,
            span=span or TILE * (self.sequences.time // TILE + 1),
            bands=variant.value_tiles,
        )

    def part_of(self, walk: Walk, which: Heads) -> Walk:
        key_heads = which.heads if self.variant.per_key else which.key_heads
        heads = dict.fromkeys(("values", "factors", "inverses", "start", "finish", "carried"), which.heads)
        heads |= dict.fromkeys(("queries", "keys", "erase_keys"), key_heads)
        heads["mixings"] = which.heads if self.variant.premixed else key_heads
        parts = {name: self.of(getattr(walk, name), own) for name, own in heads.items()}
        if walk.undecayed:
            owners = which.key_heads, which.key_heads, which.key_heads, which.heads
            parts["undecayed"] = Undecayed(*map(self.of, walk.undecayed, owners))
        return walk._replace(**parts, skip=self.of(walk.skip, which.heads, axis=0))

    def launch(self, walk: Walk, back: bool = False, beside: bool = False) -> None:
        """With `beside`, it runs at the same time as the walk that was launched last."""
        device, sequences, variant = self.device, self.sequences, self.copying_variant
        bands = sequences.chunks(walk.span) * walk.values.shape[2] * walk.bands
        reads = self.rule.delta and (walk.reads or back)  # its way back has no shorter form
        walk = walk._replace(reads=walk.reads or reads)
        if self.plan.fuses:
            carriers = 1 if reads and not back and bands <= device.multiprocessors else BANDS
            fused = FusedVariant(variant, back, reads, walk.summarises, self.rule.normalize, carriers)
            warps = (PREPARERS + carriers) * WARPS
            device.launch(fused_walk_kernel, fused, bands // carriers, warps, walk, sequences, beside)
            return
        # Backward's two walks fill the card together.
        blocks = bands * (1 if walk.states is self.no_tiles else 2)
        # Two blocks of a small state already have room to load a step ahead, so it needs no kernel for a lone one.
        is_small = not self.rule.delta and variant.key_tiles <= 2 and variant.parts == 2
        crowded = is_small or self.plan.span or blocks > device.multiprocessors
        settings = WalkVariant(variant, back, walk.z is not None, reads, 2 if crowded else 1, self.gates_aligned)
        device.launch(walk_kernel, settings, bands, WARPS, walk, sequences, beside)

    def carry(self, walk: Walk, back: bool = False) -> None:
        """Finds the state that each segment starts from, if time is split."""
        if not self.plan.span:
            return
        sequences, variant, shape = self.sequences, self.copying_variant, self.shape
        identities = variant.key_tiles if self.rule.delta and not back else 0
        self.launch(walk._replace(summarises=True, bands=walk.bands + identities), back)
        bands = sequences.seqs * shape.bands
        if self.rule.delta:
            alone = variant._replace(tile_type=variant.tile_type._replace(roles=False))
            arguments = transitions.Joining(walk.carried, walk.transitions), sequences, walk.span
            self.device.launch(transitions.matrices_kernel, (alone, back), bands, WARPS, *arguments)
        else:
            joining = walk.carried, walk.factors, sequences, walk.span, back
            self.by_warps(transitions.decays_kernel, self.variant, bands * walk.carried.shape[3], *joining)


def forward(
    device: Device,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    outputs: Sequence[Array],
    saved: Sequence[Array],
) -> None:
    out, final_state = outputs
    plan = plan_of(device, rule, problem, sequences, (out, *problem[:3], problem.z))
    call = Pass(device, rule, problem, sequences, plan, saved)
    call.prepare()
    walk = call.walk_of(problem.v, problem.start, final_state)._replace(z=problem.z)
    call.carry(walk)
    call.launch(walk._replace(out=out, reads=True))
