"""`MXArray`."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jblas
from jblas.mx.placement import as_sharding, check_whole_blocks, leaf_sharding, on_any_mesh
from jblas.primitives.mx.formats import FORMATS, MXFormat
from jblas.primitives.mx.storage import BlockScaled


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """A block-scaled array, made by `mx.quantize` or `mx.from_codes`.

    It is a pytree of arrays with the axes of the array that it stands for, so `jit`,
    `vmap`, `scan` and `device_put` treat it as they would that array. It is frozen: it has no
    gradient.
    """

    __slots__ = ("_storage", "_transposed")
    # Makes NumPy defer to `__rmatmul__`.
    __array_ufunc__ = None

    def __init__(self, storage: BlockScaled, transposed: bool = False) -> None:
        self._storage = storage
        # A transposed matrix is a view until its leaves are needed, so `x @ w.T` copies nothing.
        self._transposed = transposed

    def as_stored(self) -> tuple[BlockScaled, bool]:
        """Returns the storage, and whether this array is its matrix transpose."""
        return self._storage, self._transposed

    @property
    def storage(self) -> BlockScaled:
        return self._storage.map(jnp.matrix_transpose) if self._transposed else self._storage

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._storage.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed else shape

    @property
    def ndim(self) -> int:
        return self._storage.ndim

    @property
    def format(self) -> str:
        return self._storage.format.name

    @property
    def axis(self) -> int:
        """The axis along which the blocks run, counted from 0."""
        axis = self._storage.axis
        return 2 * self.ndim - 3 - axis if self._transposed and axis >= self.ndim - 2 else axis

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._storage))

    @property
    def sharding(self) -> jax.sharding.Sharding:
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
    return on_any_mesh(BlockScaled.codes, storage)


@jax.jit
def _scales(storage: BlockScaled) -> Array:
    return on_any_mesh(BlockScaled.scales, storage)


def _matmul(a: Any, b: Any) -> Array:
    """`gemm`, with NumPy's rule for vectors."""
    if getattr(a, "ndim", None) != 1 and getattr(b, "ndim", None) != 1:
        return jblas.gemm(a, b)
    stored = [x.as_stored() if isinstance(x, MXArray) else (x, False) for x in (a, b)]
    return _with_vectors(*zip(*stored, strict=True))


@functools.partial(jax.jit, static_argnums=1)
def _with_vectors(operands: tuple[Any, ...], transposed: tuple[bool, ...]) -> Array:
    vectors = [axis for axis, x in zip((-2, -1), operands, strict=True) if x.ndim == 1]
    matrices = [jax.tree.map(jnp.atleast_2d, x) for x in operands]
    a, b = (
        MXArray(x, is_view) if isinstance(x, BlockScaled) else x
        for x, is_view in zip(matrices, transposed, strict=True)
    )
    return jblas.gemm(a, b, trans_b="T" if -1 in vectors else "N").squeeze(vectors)
