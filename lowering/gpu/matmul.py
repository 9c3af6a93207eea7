"""The Hopper matmul kernel: one producer warpgroup copies, one or two consumers multiply."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jblas.lowering.batches import batch_entry
from jblas.lowering.gpu.loaders import LeftLoader, Stage, Stream, right_chunk
from jblas.lowering.gpu.pipeline import Ring, ring_barriers
from jblas.lowering.gpu.plan import WGMMA_ROWS, Plan
from jblas.lowering.gpu.writer import Place, Writer

# A multiprocessor has 228 KiB. The rest of each figure is for the driver, barriers and alignment.
_WHOLE_SHARED_BYTES = 225 * 1024
_HALF_SHARED_BYTES = 110 * 1024
MAX_STAGES = 8
_ENOUGH_STAGES = 3

# Three warpgroups start with 168 registers a thread. A request for more than they free would hang.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232

# Blocks that run together cover this many tiles of the left factor, and so share operands in L2.
_BAND = 16


def matmul(plan: Plan, left: LeftLoader, right: Sequence[Stream], writer: Writer) -> Array:
    """Returns the finished product, of type `writer.out_type()`."""
    tiles, consumers, batch_shape = plan.tiles, plan.tiles.consumers, writer.call.batch_shape
    stages = stage_count(plan, left, right, writer)
    steps = pl.cdiv(writer.call.sizes["k"], tiles.depth)
    streams = {"left": left.streams, "right": right}

    def produce(ring: Ring, refs: dict[str, Any]) -> None:
        def fetch_tile(slot: Array, batch: Array, row_tile: Array, column_tile: Array) -> Array:
            def side(name: str, tile: Array, step: Array, at: Array) -> Iterator[tuple[Any, Any]]:
                parts = zip(streams[name], refs[name], refs[f"{name}_buffers"], strict=True)
                for stream, ref, buffers in parts:
                    entry = batch_entry(batch, batch_shape, stream.array.shape[:-2])
                    yield stream.source(ref, entry, tile, step), buffers.at[at]

            def copies(step: Array, slot: Array) -> Iterator[tuple[Any, Any]]:
                for i in range(consumers):
                    yield from side("left", row_tile * consumers + i, step, slot * consumers + i)
                yield from side("right", column_tile, step, slot)

            return ring.produce(slot, copies)

        _for_each_tile(plan, fetch_tile)

    def consume(ring: Ring, refs: dict[str, Any], consumer: Array) -> None:
        scratch = [buffers.at[consumer] for buffers in refs["left_scratch"]]

        def compute_tile(slot: Array, batch: Array, row_tile: Array, column_tile: Array) -> Array:
            tile = row_tile * consumers + consumer

            def factors(step: Array, slot: Array) -> Iterator[tuple[Any, Any]]:
                own = [buffers.at[slot * consumers + consumer] for buffers in refs["left_buffers"]]
                for index, pieces in enumerate(left.chunks(Stage(own, scratch, tile, step))):
                    size = pieces[0].shape[1]
                    for i, j in plan.arithmetic.pairs:
                        buffer = refs["right_buffers"][j].at[slot]
                        yield pieces[i], right_chunk(right[j], buffer, index * size, size)

            place = Place(consumer, batch, tile * WGMMA_ROWS, column_tile * tiles.columns)
            writer.prefetch(refs, place)
            raw, slot = ring.consume(
                slot, factors, (WGMMA_ROWS, tiles.columns), plan.arithmetic, converts=left.converts
            )
            writer.finish(refs, place, raw)
            return slot

        ring.open()
        _for_each_tile(plan, compute_tile)
        writer.close()

    def jblas_gemm(inputs: dict[str, Any], out: Any, **scratch: Any) -> None:
        refs = {**inputs, **scratch, "out": out}
        filled, released = refs["ring"]
        ring = Ring(filled, released, stages, steps)
        warpgroup = lax.axis_index("warpgroup")

        def as_producer() -> None:
            if not tiles.is_narrow:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            produce(ring, refs)

        def as_consumer() -> None:
            if not tiles.is_narrow:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            consume(ring, refs, warpgroup)

        lax.cond(warpgroup == consumers, as_producer, as_consumer)

    kernel = plgpu.kernel(
        jblas_gemm,
        out_type=writer.out_type(),
        scratch_types={
            "left_buffers": [stream.box.buffers(stages * consumers) for stream in left.streams],
            "right_buffers": [stream.box.buffers(stages) for stream in right],
            "left_scratch": [box.buffers(consumers) for box in left.scratch],
            "ring": ring_barriers(stages, consumers * len(left.streams) + len(right), consumers),
            **writer.scratch_types(),
        },
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        # The loaders state every register layout, which leaves nothing to infer.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    arrays = {name: [s.box.aligned(s.array) for s in side] for name, side in streams.items()}
    return kernel({**arrays, **writer.inputs()})


def stage_count(plan: Plan, left: LeftLoader, right: Sequence[Stream], writer: Writer) -> int:
    consumers = plan.tiles.consumers
    fixed = writer.scratch_bytes + consumers * sum(box.nbytes for box in left.scratch)
    stage = consumers * sum(s.box.nbytes for s in left.streams) + sum(s.box.nbytes for s in right)
    stages = (_HALF_SHARED_BYTES - fixed) // stage
    if not plan.tiles.is_narrow or stages < _ENOUGH_STAGES:
        stages = (_WHOLE_SHARED_BYTES - fixed) // stage
    return min(stages, MAX_STAGES)


def _for_each_tile(plan: Plan, visit: Callable[[Array, Array, Array, Array], Array]) -> None:
    """Calls `slot = visit(slot, batch, row_tile, column_tile)` on each of this block's tiles."""
    _, rows, columns = plan.grid
    block, band_rows = lax.axis_index("block"), min(_BAND, rows)

    def turn(index: Array, slot: Array) -> Array:
        batch, tile = _divmod(block + index * plan.blocks, rows * columns)
        band, tile = _divmod(tile, band_rows * columns)
        column, row = _divmod(tile, jnp.minimum(band_rows, rows - band * band_rows))
        return visit(slot, batch, band * band_rows + row, column)

    turns = lax.div(math.prod(plan.grid) - 1 - block, plan.blocks) + 1
    lax.fori_loop(0, turns, turn, jnp.int32(0))


def _divmod(x: Array, y: Array | int) -> tuple[Array, Array]:
    return lax.div(x, y), lax.rem(x, y)
