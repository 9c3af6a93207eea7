"""Reads dense and MX matrices in generated code, so that kernels need not tell them apart."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jblas.lowering.cpu import codecs
from jblas.lowering.cpu.builder import CACHE_LINE, Function
from jblas.lowering.cpu.values import (
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Value,
    concatenate,
    type_for,
    vector,
)
from jblas.primitives.dtypes import F32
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
    def halves_share_bytes(self) -> bool:
        """Whether rows that are 16 apart lie in the same bytes."""
        fmt = self.format
        return fmt is not None and not self.blocks_in_rows and fmt.bits < 8 and fmt.block == BLOCK

    @property
    def is_slow_to_decode(self) -> bool:
        return self.format is not None or self.dtype.itemsize == 1

    @property
    def block(self) -> int:
        return self.format.block if self.format else BLOCK

    @property
    def has_tensor_scales(self) -> bool:
        return self.format is not None and self.format.scale_format is not None

    @property
    def blocks_in_columns(self) -> bool:
        return self.format is not None and not self.blocks_in_rows

    def bytes_of(self, columns: Any) -> Any:
        """The length of `columns` entries of a row. In blocked rows, it must be whole blocks."""
        if self.format and self.blocks_in_rows and self.format.bits < 8:
            return columns // self.block * self.format.block_bytes
        return columns * self.dtype.itemsize


class Row(NamedTuple):
    """Where a row starts.

    Attributes:
      planes: its bytes. Packed blocks that run down columns have a row of bytes for each plane.
      first_bits: in that case, where the row's field lies in each byte.
    """

    planes: tuple[Value, ...]
    first_bits: tuple[Any, ...]
    scales: Value
    tensor_scales: Value

    @property
    def data(self) -> Value:
        return self.planes[0]


class Stored(NamedTuple):
    """One matrix in memory. Its fields pass from one generated function to the next."""

    data: Value
    scales: Value
    tensor_scales: Value
    rows: Value
    columns: Value


STORED_PARAMETERS = (POINTER, POINTER, POINTER, I64, I64)


class Reader:
    """Generates the loads from one matrix.

    MX values are right at any scale in float64, and at ordinary scales in float32.
    """

    def __init__(self, f: Function, encoding: Encoding, stored: Stored) -> None:
        self.f, self.encoding, self.stored = f, encoding, stored
        self.scale_stride = columns = stored.columns
        if encoding.blocks_in_rows:
            self.scale_stride = columns.ceil_div(encoding.block)
            columns = self.scale_stride * encoding.block
        self.stride = encoding.bytes_of(columns)

    def row(self, index: Value) -> Row:
        return self.row_in_block(index // BLOCK, index // HALF_BLOCK % 2, index % HALF_BLOCK, index)

    def row_in_block(self, block: Value, half: Any, offset: Any, index: Any = None) -> Row:
        """Row `32 block + 16 half + offset`. In this form rows visibly share bytes and scales."""
        fmt, (data, scales, tensor_scales, _, _) = self.encoding.format, self.stored
        index = block * BLOCK + offset + half * HALF_BLOCK if index is None else index
        if fmt is None or self.encoding.blocks_in_rows:
            scales += index * self.scale_stride
            return Row((data + index * self.stride,), (), scales, tensor_scales + 4 * index)
        if fmt.block == HALF_BLOCK:
            block, half = 2 * block + half, 0
        scales += block * self.scale_stride
        if fmt.bits == 8:
            return Row((data + index * self.stride,), (0,), scales, tensor_scales)
        planes, first_bits, first_byte = [], [], block * fmt.block_bytes
        for width in fmt.planes:
            size = fmt.block * width // 8
            field, byte = (offset // size, offset % size) if size < HALF_BLOCK else (0, offset)
            planes.append(data + (first_byte + byte) * self.stride)
            first_bits.append((half * (HALF_BLOCK // size) + field) * width)
            first_byte += size
        return Row(tuple(planes), tuple(first_bits), scales, tensor_scales)

    def skip(self, row: Row, columns: Value) -> Row:
        """Returns the rest of a row, after some columns. In blocked rows, that is whole blocks."""
        encoding = self.encoding
        planes = tuple(plane + encoding.bytes_of(columns) for plane in row.planes)
        if encoding.blocks_in_rows:
            return row._replace(planes=planes, scales=row.scales + columns // encoding.block)
        return Row(planes, row.first_bits, row.scales + columns, row.tensor_scales + 4 * columns)

    def spans(self, length: Value, width: int) -> Iterator[tuple[Value, Value | None]]:
        """Walks `length` columns as `Function.chunks` does. Blocks are stored whole."""
        if not self.encoding.blocks_in_rows:
            yield from self.f.chunks(length, width)
            return
        assert width == BLOCK
        blocks = length.ceil_div(self.encoding.block)
        if self.encoding.block < BLOCK:
            yield from self.f.chunks(blocks * self.encoding.block, BLOCK)
        else:
            with self.f.range(0, blocks) as block:
                yield block * BLOCK, None

    def prefetch(
        self, row: Row, column: Value, width: int, ahead: Any, into_first_level: bool = True
    ) -> None:
        """Hints the bytes that lie `ahead` of those that `read` would load."""
        for plane in self.skip(row, column).planes:
            for offset in range(0, self.encoding.bytes_of(width), CACHE_LINE):
                self.f.prefetch(plane + ahead + offset, into_first_level=into_first_level)

    def read(
        self, row: Row, column: Value, width: int, dtype: np.dtype, count: Value | None = None
    ) -> Value:
        """Returns `width` entries from `column` on, or the first `count` of them and zeros.

        In blocked rows, the entries are one of `spans`.
        """
        fmt, row = self.encoding.format, self.skip(row, column)
        if fmt is None:
            return codecs.load_dense(self.f, row.data, self.encoding.dtype, dtype, width, count)
        if self.encoding.blocks_in_columns:
            return self._across_blocks(fmt, row, width, dtype, count)
        first = self._block(fmt, row, dtype)
        if fmt.block == BLOCK:
            return first
        if count is not None:
            return concatenate([first, first.like(0)])
        following = self.skip(row, self.f.constant(fmt.block))
        return concatenate([first, self._block(fmt, following, dtype)])

    def _block(self, fmt: MXFormat, row: Row, dtype: np.dtype) -> Value:
        f, scalar = self.f, type_for(dtype)
        has_table = fmt.bits == 4 and not fmt.scale_format and dtype == F32
        if has_table and codecs.shuffles_bytes(f, fmt.block):
            packed = f.load(row.data, vector(I8, HALF_BLOCK))
            return codecs.float4_from_bytes(f, packed, (0, 4), f.byte(row.scales))
        fields, at = [], row.data
        for width in fmt.planes:
            size = fmt.block * width // 8
            plane = f.load(at, vector(I8, size)).convert(_code_type(fmt), unsigned=True)
            fields.append(concatenate([plane >> first_bit for first_bit in range(0, 8, width)]))
            at += size
        codes, scale_byte = _joined(fmt, fields), f.byte(row.scales)
        if has_table:
            return codecs.float4(f, codes, scale_byte)
        scale = codecs.one_scale(f, scale_byte, fmt, dtype)
        if fmt.scale_format:
            scale *= codecs.tensor_scales(f, row.tensor_scales, dtype, 1).lane(0)
        return codecs.elements(f, codes, fmt).convert(scalar) * scale.splat(fmt.block)

    def _across_blocks(
        self, fmt: MXFormat, row: Row, width: int, dtype: np.dtype, count: Value | None
    ) -> Value:
        f, code_type = self.f, _code_type(fmt)
        planes = [f.load(plane, vector(I8, width), count) for plane in row.planes]
        if fmt.bits == 4 and codecs.shuffles_bytes(f, width):
            parts = planes[0].split(BLOCK)
            values = concatenate([codecs.float4_from_bytes(f, x, row.first_bits) for x in parts])
        else:
            fields = [
                plane.convert(code_type, unsigned=True)
                >> f.constant(first_bit).convert(code_type).splat(width)
                for plane, first_bit in zip(planes, row.first_bits, strict=True)
            ]
            values = codecs.elements(f, _joined(fmt, fields), fmt)
        scales = codecs.scales(f, f.load(row.scales, vector(I8, width), count), fmt, dtype)
        if fmt.scale_format:
            scales *= codecs.tensor_scales(f, row.tensor_scales, dtype, width, count)
        return values.convert(type_for(dtype)) * scales


def _code_type(fmt: MXFormat) -> Any:
    """The integers in which `codecs.elements` wants a format's codes."""
    return {8: I8, 6: I16, 4: I32}[fmt.bits]


def _joined(fmt: MXFormat, fields: list[Value]) -> Value:
    """Puts codes together from their planes. Bits above a field, or a code, are arbitrary."""
    if len(fields) == 1:
        return fields[0]
    low, high = fields
    return (low & (1 << fmt.planes[0]) - 1) | (high << fmt.planes[0])
