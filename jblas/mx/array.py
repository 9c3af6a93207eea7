"""`MXArray`."""

import json
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jblas
from jblas.dispatch import jitted
from jblas.mx.placement import as_sharding, check_whole_blocks, leaf_sharding, on_any_mesh
from jblas.primitives.mx.formats import FORMATS, MXFormat
from jblas.primitives.mx.storage import BlockScaled


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """A block-scaled array, `element * scale`, made by `mx.quantize` or `mx.from_codes`.

    It has any shape, with one scale for each block of entries along `axis`. It is a pytree of
    arrays with the axes of the array that it stands for, so `jit`, `vmap`, `scan` and `device_put`
    treat it as they would that array. It is frozen: it has no gradient.
    """

    __slots__ = ("_storage", "_transposed")
    # Makes NumPy defer to `__rmatmul__`.
    __array_ufunc__ = None
    # JAX clamps an index, so iterating by index would never end.
    __iter__ = None

    def __init__(self, storage: BlockScaled, transposed: bool = False) -> None:
        self._storage = storage
        # A transposed matrix is a view until its leaves are needed, so `x @ w.T` copies nothing.
        self._transposed = transposed

    def as_stored(self) -> tuple[BlockScaled, bool]:
        """Returns the storage, and whether this array is its matrix transpose."""
        return self._storage, self._transposed

    @property
    def storage(self) -> BlockScaled:
        """The leaves, in this array's order of axes. Their contents are private."""
        return self._storage.map(jnp.matrix_transpose) if self._transposed else self._storage

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for."""
        shape = self._storage.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed else shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._storage.ndim

    @property
    def format(self) -> str:
        """The name that `mx.quantize` takes, such as "mxfp4"."""
        return self._storage.format.name

    @property
    def axis(self) -> int:
        """The axis along which the blocks run, counted from 0."""
        axis = self._storage.axis
        return 2 * self.ndim - 3 - axis if self._transposed and axis >= self.ndim - 2 else axis

    @property
    def nbytes(self) -> int:
        """The size of the packed elements and scales."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._storage))

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """How the elements are placed. The scales lie beside them."""
        return self.storage.data.sharding

    def to_device(self, device: Any) -> "MXArray":
        """Returns this array on a device, or with a sharding or a spec of the current mesh.

        Each shard must hold whole blocks.
        """
        if (sharding := as_sharding("MXArray.to_device", device)) is None:
            return self
        try:
            check_whole_blocks(sharding, self.shape, self.axis, self._storage.format.block)
        except ValueError as error:
            raise ValueError(f"MXArray.to_device: {self} cannot be placed: {error}") from None
        return jax.tree.map(lambda x: jax.device_put(x, leaf_sharding(sharding, x.shape)), self)

    @property
    def codes(self) -> Array:
        """uint8, one element code for each entry."""
        return _codes(self.storage)

    @property
    def scales(self) -> Array:
        """uint8 scale bytes: this array's shape, with one entry for each block along `axis`."""
        return _scales(self.storage)

    @property
    def tensor_scale(self) -> Array | None:
        """The float32 scalar that multiplies every block's scale in "nvfp4", and otherwise None.

        A stack of such arrays, as `vmap` makes, has several. They come as an array that broadcasts
        against this one, or under `jit`, where the shape cannot depend on them, as NaN.
        """
        storage = self.storage
        if storage.tensor_scale_bits is None:
            return None
        with jax.ensure_compile_time_eval():
            is_shared, scale = _shared_float(storage.tensor_scale_bits)
        is_scalar = isinstance(is_shared, jax.core.Tracer) or is_shared
        return scale if is_scalar else storage.tensor_scales

    @property
    def mT(self) -> "MXArray":
        """The array with its last two axes swapped. The blocks stay as they are."""
        if self.ndim < 2:
            raise ValueError(f"MXArray.mT needs at least two axes, got shape {self.shape}")
        return MXArray(self._storage, not self._transposed)

    @property
    def T(self) -> "MXArray":
        """The array with its axes reversed. The blocks stay as they are."""
        return self.mT if self.ndim == 2 else MXArray(self.storage.map(jnp.transpose))

    def __getitem__(self, index: Any) -> "MXArray":
        """Indexes as JAX does, along any axes but that of the blocks, which must be taken whole."""
        if index is Ellipsis:
            return self
        if not _takes_whole(index, self.axis, self.ndim):
            raise IndexError(
                f"{self} cannot be indexed along axis {self.axis}, which has its blocks; "
                "call mx.dequantize first"
            )
        return MXArray(self.storage.map(lambda leaf: leaf[index]))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self} is not a dense array. Multiply it with @, jblas.gemm, jblas.dot_general or "
            "jblas.einsum, or call mx.dequantize"
        )

    def __matmul__(self, other: Any) -> Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return _matmul(other, self)

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "shape") for leaf in self._leaves(self._storage)):
            return f"MXArray({self._storage})"
        return f"MXArray(shape={self.shape}, format={self.format!r}, axis={self.axis})"

    @staticmethod
    def _leaves(storage: BlockScaled) -> tuple[Array | None, ...]:
        return tuple(getattr(storage, name) for name in _leaf_names(storage.format))

    def tree_flatten(self) -> tuple[Any, Any]:
        storage = self.storage
        return self._leaves(storage), (storage.format, storage.padding)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, static = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, _leaf_names(self._storage.format))
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "MXArray":
        data, stored_scales, *rest = leaves
        return cls(BlockScaled(data, stored_scales, *static, *rest))


def without_views(operands: Iterable[Any]) -> tuple[tuple[bool, ...], list[Any]]:
    """Splits off each MX operand's transposition as a flag, so that `jit` does not carry it out."""
    pairs = [x.as_stored() if isinstance(x, MXArray) else (x, False) for x in operands]
    return tuple(is_view for _, is_view in pairs), [stored for stored, _ in pairs]


def with_views(views: Iterable[bool], stored: Iterable[Any]) -> list[Any]:
    """Undoes `without_views`."""
    pairs = zip(stored, views, strict=True)
    return [MXArray(x, is_view) if isinstance(x, BlockScaled) else x for x, is_view in pairs]


def _from_json(text: bytes) -> tuple[MXFormat, int]:
    name, padding = json.loads(text)
    return FORMATS[name], padding


jax.export.register_pytree_node_serialization(
    MXArray,
    serialized_name="jblas.mx.MXArray",
    serialize_auxdata=lambda static: json.dumps([static[0].name, static[1]]).encode(),
    deserialize_auxdata=_from_json,
)


def _leaf_names(fmt: MXFormat) -> tuple[str, ...]:
    return ("data", "stored_scales", "tensor_scale_bits")[: 3 if fmt.scale_format else 2]


def _takes_whole(index: Any, axis: int, ndim: int) -> bool:
    """Whether a NumPy index leaves an axis as it is."""

    def axes_of(part: Any) -> int:
        if part is None or part is Ellipsis:
            return 0
        return np.ndim(part) if getattr(part, "dtype", type(part)) == np.dtype(bool) else 1

    parts = index if isinstance(index, tuple) else (index,)
    spare = ndim - sum(map(axes_of, parts))
    by_axis = []
    for part in parts:
        by_axis += [slice(None)] * spare if part is Ellipsis else [part] * axes_of(part)
    return all(isinstance(part, slice) and part == slice(None) for part in by_axis[axis : axis + 1])


@jax.jit
def _shared_float(bits: Array) -> tuple[Array, Array]:
    """Returns whether all entries are the same, and their float32 value or else NaN."""
    if not bits.size:
        return jnp.array(True), jnp.float32(1)
    is_shared = bits.min() == bits.max()
    value = lax.bitcast_convert_type(bits.max(), jnp.float32)
    return is_shared, jnp.where(is_shared, value, jnp.nan)


@jax.jit
def _codes(storage: BlockScaled) -> Array:
    storage.check("MXArray.codes")
    return on_any_mesh(BlockScaled.codes, storage)


@jax.jit
def _scales(storage: BlockScaled) -> Array:
    storage.check("MXArray.scales")
    return on_any_mesh(BlockScaled.scales, storage)


def _matmul(a: Any, b: Any) -> Array:
    """`gemm`, with NumPy's rule for vectors."""
    if getattr(a, "ndim", None) != 1 and getattr(b, "ndim", None) != 1:
        return jblas.gemm(a, b)
    views, stored = without_views((a, b))
    return jitted(_with_vectors, views)(stored)


def _with_vectors(views: tuple[bool, ...], stored: list[Any]) -> Array:
    vectors = [axis for axis, x in zip((-2, -1), stored, strict=True) if x.ndim == 1]
    a, b = with_views(views, jax.tree.map(jnp.atleast_2d, stored))
    return jblas.gemm(a, b, trans_b="T" if -1 in vectors else "N").squeeze(vectors)
