"""Reads dense and MX matrices in generated code, so that kernels need not tell them apart."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jblas.lowering.cpu import codecs
from jblas.lowering.cpu.builder import CACHE_LINE, Function
from jblas.lowering.cpu.values import (
    I8,
    I32,
    I64,
    POINTER,
    Value,
    concatenate,
    type_for,
    vector,
)
from jblas.primitives.dtypes import F64
from jblas.primitives.mx.formats import BLOCK, MXFormat
from jblas.primitives.mx.storage import BlockScaled, Matrix

HALF_BLOCK = BLOCK // 2


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a row-major operand of a product is stored.

    Attributes:
      k_is_columns: whether the contraction runs along each row.
      blocks_in_rows: whether each MX block lies within a row, or else runs down a column.
    """

    dtype: np.dtype
    k_is_columns: bool
    format: MXFormat | None = None
    blocks_in_rows: bool = False

    @staticmethod
    def of(x: Matrix, k_axis: int) -> "Encoding":
        if isinstance(x, BlockScaled):
            return Encoding(x.dtype, k_axis == -1, x.format, x.matrix_axis == -1)
        return Encoding(x.dtype, k_axis == -1)

    @property
    def is_packed(self) -> bool:
        return self.format is not None and self.format.bits == 4

    @property
    def blocks_in_columns(self) -> bool:
        return self.format is not None and not self.blocks_in_rows

    def bytes_of(self, columns: Any) -> Any:
        """The length of `columns` entries of a row. In blocked rows, it must be whole blocks."""
        if self.is_packed and self.blocks_in_rows:
            return columns // 2
        return columns * self.dtype.itemsize


class Row(NamedTuple):
    data: Value
    scales: Value
    # 1 if the row is in the high halves of packed bytes.
    half: Any


class Stored(NamedTuple):
    """One matrix in memory. Its fields pass from one generated function to the next."""

    data: Value
    scales: Value
    rows: Value
    columns: Value


STORED_PARAMETERS = (POINTER, POINTER, I64, I64)


class Reader:
    """Generates the loads from one matrix.

    MX values are exact at any scale in float64, and at ordinary scales in float32.
    """

    def __init__(self, f: Function, encoding: Encoding, stored: Stored) -> None:
        self.f, self.encoding, self.stored = f, encoding, stored
        self.scale_stride = columns = stored.columns
        if encoding.blocks_in_rows:
            self.scale_stride = columns.ceil_div(BLOCK)
            columns = self.scale_stride * BLOCK
        self.stride = encoding.bytes_of(columns)

    def row(self, index: Value) -> Row:
        return self.row_in_block(index // BLOCK, index // HALF_BLOCK % 2, index % HALF_BLOCK, index)

    def row_in_block(self, block: Value, half: Any, offset: Any, index: Any = None) -> Row:
        """Row `32 block + 16 half + offset`. In this form rows visibly share bytes and scales."""
        encoding, stored = self.encoding, self.stored
        index = block * BLOCK + offset + half * HALF_BLOCK if index is None else index
        scales = (
            stored.scales + (block if encoding.blocks_in_columns else index) * self.scale_stride
        )
        if encoding.is_packed and encoding.blocks_in_columns:
            index = block * HALF_BLOCK + offset
        return Row(stored.data + index * self.stride, scales, half)

    def skip(self, row: Row, columns: Value) -> Row:
        """Returns the rest of a row, after a multiple of 32 columns."""
        scales = row.scales + (columns // BLOCK if self.encoding.blocks_in_rows else columns)
        return Row(row.data + self.encoding.bytes_of(columns), scales, row.half)

    def spans(self, length: Value, width: int) -> Iterator[tuple[Value, Value | None]]:
        """Walks `length` columns as `Function.chunks` does. Blocks are stored whole."""
        if self.encoding.blocks_in_rows and width == BLOCK:
            with self.f.range(0, length.ceil_div(BLOCK)) as block:
                yield block * BLOCK, None
        else:
            yield from self.f.chunks(length, width)

    def prefetch(
        self, row: Row, column: Value, width: int, ahead: Any, into_first_level: bool = True
    ) -> None:
        """Hints the bytes that lie `ahead` of those that `read` would load."""
        start = row.data + self.encoding.bytes_of(column) + ahead
        for offset in range(0, self.encoding.bytes_of(width), CACHE_LINE):
            self.f.prefetch(start + offset, into_first_level=into_first_level)

    def read(
        self, row: Row, column: Value, width: int, dtype: np.dtype, count: Value | None = None
    ) -> Value:
        """Returns `width` entries from `column` on, or the first `count` of them and zeros.

        In blocked rows, the entries are one whole block.
        """
        f, encoding = self.f, self.encoding
        data = row.data + encoding.bytes_of(column)
        if encoding.format is None:
            return codecs.load_dense(f, data, encoding.dtype, dtype, width, count)
        gain = codecs.FLOAT8_GAIN.get(encoding.dtype, 1.0)
        if encoding.blocks_in_columns:
            elements = self._elements(row, data, width, count)
            scale_bytes = f.load(row.scales + column, vector(I8, width), count)
            decode = codecs.exact_scales if dtype == F64 else codecs.ordinary_scales
            return elements.convert(type_for(dtype)) * decode(f, scale_bytes, gain)
        assert width == BLOCK
        scale_byte = f.byte(row.scales + column // BLOCK)
        if not encoding.is_packed:
            elements = self._elements(row, data, width, None)
        elif dtype == F64:
            elements = codecs.float4(f, self._packed_block(data))
        else:
            return codecs.float4(f, self._packed_block(data), scale_byte)
        scale = codecs.one_scale(f, scale_byte, dtype, gain)
        return elements.convert(type_for(dtype)) * scale.splat(BLOCK)

    def _packed_block(self, data: Value) -> Value:
        pairs = self.f.load(data, vector(I8, HALF_BLOCK)).convert(I32, unsigned=True)
        return concatenate([pairs, pairs >> 4])

    def _elements(self, row: Row, data: Value, width: int, count: Value | None) -> Value:
        """Decodes one element from each byte."""
        codes = self.f.load(data, vector(I8, width), count)
        if not self.encoding.is_packed:
            return codecs.float8_bits(codes, self.encoding.dtype)
        shift = (self.f.constant(row.half) * 4).convert(I32).splat(width)
        return codecs.float4(self.f, codes.convert(I32, unsigned=True) >> shift)
