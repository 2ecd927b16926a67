"""A scan on a GPU or in the emulator."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...._algorithms.persistent import shard
from ...._algorithms.persistent.weight_gradient import sum_over_steps
from ...._algorithms.sums import add_groups
from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import WARP
from ...._cuda.language.matrix import operand_type
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.indices import ceil_div
from ...._steps.graph import Shape, Symbol
from ..execution import Executor, Job
from ..schedule import SPAN, Loop
from ..strided import NeedsCopy, Strided
from . import maps, moves, weights
from .kernels import general_kernel, writer_of
from .team_writer import Variant

_SHIFTED_VALUES = 4096  # of a block


class _Device(Executor):
    back_end = "cuda"

    def allocate(self, shape: Shape, dtype: str, zeroed: bool = False) -> Any:
        return self.device.scratch(shape, dtype, zeroed)

    def plain(self, view: Strided) -> Any:
        return self.device.view(view.array, view.sizes, view.strides, view.offset)

    def fill(self, jobs: Sequence[Job]) -> None:
        maps.fill(self, jobs)

    def _matrices(self, view: Strided) -> list[Any] | None:
        """For each head, the rows of all steps, if cuBLAS can take them."""
        heads, rows, columns = view.shape
        try:
            found = [
                view.slice(0, n, n + 1).as_shape((math.prod(view.sizes[:2]) * rows, columns)) for n in range(heads)
            ]
        except NeedsCopy:
            return None
        (down, across), size = found[0].strides, view.array.itemsize
        is_usable = (across == size and down >= columns * size) or (down == size and across >= found[0].sizes[0] * size)
        return [*map(self.plain, found)] if is_usable else None

    def _factor(self, x: Symbol) -> list[Any]:
        """Padding must hold zeros, as it does in a copy."""
        view = self.view_of(x)
        is_direct = view and name_of(view.array.dtype) == self.options.operand
        found = (
            self._matrices(view) if view and is_direct and not (self.is_padded and view.sizes[:2] != (1, 1)) else None
        )
        return found or self._matrices(self.copy_of(x, self.options.operand)) or []

    def multiply(self, y: Symbol) -> None:
        device, target = self.device, self.target(y)
        left, right = y.operands
        if not math.prod(self.extent.of(self.graph.domain(left.id))) * left.node.size * right.node.size:
            self.fill([(self.graph.real(0).broadcast(y.shape), target)] * (math.prod(target.sizes) > 0))
            return
        operand = operand_type(self.options.operand, self.options.acc_dtype, device)
        for matrices in zip(self._matrices(target) or [], self._factor(left), self._factor(right), strict=True):
            if y.node.operation == "pairs":
                sum_over_steps(device, *matrices, operand)
            else:
                device.multiply(*matrices, operand)

    def _variants(self, given: Loop, products: list[int]) -> Iterator[Variant]:
        """From the quickest to the one that always fits."""
        device, options = self.device, self.options
        loop, ids = given.in_sums(products)
        operand = operand_type(options.operand, options.acc_dtype, device)
        shapes = (given.nodes[given.nodes[i].operands[1]].shape for i in products)
        sizes = [weights.Weight(depth, columns, operand) for _, depth, columns in shapes]
        for placed in weights.placements(device, sizes, self.extent.sequences.seqs):
            by_node = tuple(zip((ids[i] for i in products), placed, strict=True))
            yield Variant(loop, options.acc_dtype, device.shared_bytes, weights=by_node)
        yield Variant(given.in_sums()[0], options.acc_dtype, device.shared_bytes)

    def _laid_out(self, x: Symbol, weight: weights.Weight) -> tuple[Any, weights.Weight]:
        """The weight's array, as its multiplier reads it."""
        if weight.tiling:
            [view] = self.arrays([x], [None])
            array = permuted(self.device, self.plain(view.squeeze()), 0, 2, 1, 3)
            return shard.arrange(self.device, weight.tiling, array, weight.members, weight.share), weight
        [view] = self.arrays([x], [self.options.operand], dense_rows=True)
        array = self.plain(view.squeeze())
        return array, weight._replace(is_aligned=in_vectors(self.device, weight.vector, array))

    def loop(self, loop: Loop, operands: Sequence[Symbol], targets: Sequence[Strided], checkpoints: Any) -> None:
        device, sequences, acc_dtype = self.device, self.extent.sequences, self.options.acc_dtype
        given = dict(zip((*loop.states, *loop.inputs, *loop.constants), operands, strict=True))
        views = self.arrays(operands, [None] * len(operands))
        views = [view.squeeze(len(loop.lanes)) for view in (*views, *targets)]
        arrays, strides = [*map(self.plain, views)], tuple(view.fixed_strides for view in views)

        products = loop.weighted()
        variant = next(each for each in self._variants(loop, products) if writer_of(each).fits)
        laid_out = {
            node: self._laid_out(given[loop.nodes[i].operands[1]], weight)
            for i, (node, weight) in zip(products, variant.weights, strict=False)
        }
        by_node = tuple((node, weight) for node, (_, weight) in laid_out.items())
        variant = variant._replace(strides=strides, weights=by_node)
        writer, teams = writer_of(variant), sequences.seqs * math.prod(loop.lanes)
        space = device.scratch((teams * variant.members, writer.ends["g"]), acc_dtype)
        histories = device.scratch((teams, min(SPAN, sequences.time), writer.remade_size), acc_dtype)
        arguments = sequences, space, checkpoints, histories, *(array for array, _ in laid_out.values()), *arrays
        device.launch(general_kernel, variant, teams * variant.members, writer.threads // WARP, *arguments)

    def shift(self, values: Strided, first: Strided, shifted: Strided | None, last: Strided, backward: bool) -> None:
        sequences, [columns] = self.extent.sequences, values.shape
        span = max(_SHIFTED_VALUES // max(columns, 1), 1)
        arrays = (each and self.plain(each.reshape((columns,))) for each in (values, first, shifted, last))
        arguments = *arrays, sequences._replace(reverse=sequences.reverse != backward), span
        self.device.launch(moves.shift_kernel, self.options.acc_dtype, sequences.chunks(span), moves.WARPS, *arguments)

    def add_up(self, totals: Strided, parts: Strided) -> None:
        size, acc_dtype = math.prod(totals.shape), self.options.acc_dtype
        target, terms = (self.plain(each.reshape((size,))) for each in (totals, parts))
        if not terms.size:
            terms = self.device.scratch(target.shape, acc_dtype, zeroed=True)
        if target.shape[0] != terms.shape[0] and target.shape[1] != terms.shape[1]:
            by_row = self.device.scratch((terms.shape[0], 1, size), acc_dtype)
            add_groups(self.device, by_row, terms, 1, acc_dtype)
            terms = by_row
        add_groups(self.device, target, terms, 0 if target.shape[0] != terms.shape[0] else 1, acc_dtype)

    def with_substeps(self, count: int) -> Sequences:
        def scaled(boundaries: Any) -> Any:
            target = self.device.scratch(boundaries.shape, "int64")
            blocks = ceil_div(boundaries.shape[0], moves.WARPS * WARP)
            self.device.launch(moves.substeps_kernel, None, blocks, moves.WARPS, target, boundaries, count)
            return target

        seqs, time, *boundaries, reverse = self.extent.sequences
        cu_seqlens, lengths = (None if each is None else scaled(each) for each in boundaries)
        return Sequences(seqs, count * time, cu_seqlens, lengths, reverse)


forward, backward = _Device.forward, _Device.backward
