"""`einsum`: subscripts as a chain of `dot_general`s."""

import collections
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import opt_einsum
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jblas.contraction import check_drop_in, dot_general, hashable_options, mx_result_dtype
from jblas.dispatch import jitted
from jblas.mx.array import MXArray, with_views, without_views
from jblas.mx.convert import dequantize
from jblas.mx.recipe import Recipe

# Stands for a symbolic size while the order of the products is chosen.
_TYPICAL_SIZE = 64


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: str | bool | Sequence[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    recipe: Recipe | None = None,
    key: Array | None = None,
) -> Array:
    """`jnp.einsum` on jblas's kernels, such as `einsum("btd,dhf->bthf", x, w)`.

    That is `out[b, t, h, f] = sum_d x[b, t, d] * w[d, h, f]`. Shapes, dtypes, shardings and the
    default precision are JAX's.

    Args:
      subscripts: with `operands`, as in `jnp.einsum`. Any operand may be an `MXArray`.
      optimize: as in JAX: how to choose the order of the products.
      precision: as in JAX. None means `jax.default_matmul_precision`.
      preferred_element_type: the dtype of the result; by default that of the dense operands.
      out_sharding: as in JAX.
      recipe: quantises each product along its contraction, as `mx.matmul` does. The earlier
        operand takes `recipe.lhs`.
      key: as in `mx.matmul`.
    """
    if not isinstance(subscripts, str):
        inputs, output, operands = opt_einsum.parser.parse_einsum_input((subscripts, *operands))
        subscripts = f"{inputs}->{output}"
    check_drop_in("einsum", {f"operand {i}": x for i, x in enumerate(operands)}, recipe, key)
    views, stored = without_views(operands)
    if isinstance(optimize, list | tuple):
        optimize = tuple(map(tuple, optimize))
    options = hashable_options(precision, preferred_element_type)
    return jitted(_einsum, subscripts, views, optimize, *options, out_sharding, recipe)(stored, key)


def _einsum(
    subscripts: str,
    views: tuple[bool, ...],
    optimize: Any,
    precision: Any,
    dtype: Any,
    out_sharding: Any,
    recipe: Recipe | None,
    stored: list[Any],
    key: Array | None,
) -> Array:
    arrays = with_views(views, stored)
    inputs, output, _ = opt_einsum.parser.parse_einsum_input((subscripts, *arrays))
    terms = [_term(i, arrays[i], names) for i, names in enumerate(inputs.split(","))]
    _check_sizes(terms)
    if dtype is None and any(isinstance(x, MXArray) for x in arrays):
        dtype = mx_result_dtype(*(term.array for term in terms))
    elif dtype is None and not all(jax.typeof(term.array).weak_type for term in terms):
        dtype = jnp.result_type(*(term.array for term in terms))

    if len(terms) == 1:
        return _reduced(terms[0], output, dtype, out_sharding).array
    path = _path(terms, output, optimize)
    options: dict[str, Any] = {"dtype": dtype, "precision": precision, "recipe": recipe}

    def contract_all(arrays: list[Any], key: Array | None, out_sharding: Any = None) -> Array:
        left = [term._replace(array=x) for term, x in zip(terms, arrays, strict=True)]
        for step, pair in enumerate(path, 1):
            x, y = sorted(
                (left.pop(i) for i in sorted(pair, reverse=True)), key=lambda t: t.position
            )
            if left:
                needed = output + "".join(term.names for term in left)
                kept = "".join(dict.fromkeys(n for n in x.names + y.names if n in needed))
                own_key = None if key is None else jax.random.fold_in(key, step)
                left.append(_contract(x, y, kept, None, key=own_key, **options))
        return _contract(x, y, output, out_sharding, key=key, **options).array

    if out_sharding is None or len(path) == 1:
        return contract_all(arrays, key, out_sharding)
    # As in JAX, the compiler shards the intermediate results.
    return jax.sharding.auto_axes(contract_all, out_sharding=out_sharding)(arrays, key)


class _Term(NamedTuple):
    array: Any
    names: str
    # That of its first operand among the arguments.
    position: int


def _term(position: int, x: Any, names: str) -> _Term:
    if len(names) != x.ndim:
        raise ValueError(
            f"einsum: operand {position} has shape {x.shape}, but {len(names)} subscripts"
        )
    return _Term(x, names, position)


def _check_sizes(terms: list[_Term]) -> None:
    sizes = collections.defaultdict(set)
    for term in terms:
        for name, size in zip(term.names, term.array.shape, strict=True):
            # Size 1 broadcasts between operands, but not along a diagonal.
            if size != 1 or term.names.count(name) > 1:
                sizes[name].add(size)
    for name, found in sizes.items():
        if len(found) > 1:
            shapes = ", ".join(f"{term.names}: {term.array.shape}" for term in terms)
            raise ValueError(f"einsum: subscript {name!r} has several sizes in {shapes}")


def _path(terms: list[_Term], output: str, optimize: Any) -> list[tuple[int, ...]]:
    """The pairs to multiply. Each leaves the list, and its product joins the end."""
    if len(terms) == 2 or optimize is False:
        return [(0, 1), *((0, last) for last in range(len(terms) - 2, 0, -1))]
    shapes = [[n if isinstance(n, int) else _TYPICAL_SIZE for n in t.array.shape] for t in terms]
    equation = f"{','.join(term.names for term in terms)}->{output}"
    optimize = "optimal" if optimize is True else optimize
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=optimize)
    if any(len(step) != 2 for step in path):
        return _path(terms, output, False)
    return path


def _reduced(term: _Term, names: str, dtype: Any, out_sharding: Any = None) -> _Term:
    """Sums, takes diagonals and transposes."""
    x = dequantize(term.array) if isinstance(term.array, MXArray) else term.array
    x = jnp.einsum(
        f"{term.names}->{names}", x, preferred_element_type=dtype, out_sharding=out_sharding
    )
    return _Term(x, names, term.position)


def _contract(
    x: _Term,
    y: _Term,
    output: str,
    out_sharding: Any,
    *,
    dtype: Any,
    precision: Any,
    recipe: Recipe | None,
    key: Array | None,
) -> _Term:
    x, y = _without_broadcasts(x, y, dtype), _without_broadcasts(y, x, dtype)
    x, y = _keeping(x, output + y.names, dtype), _keeping(y, output + x.names, dtype)
    position = x.position
    batch = "".join(n for n in output if n in x.names and n in y.names)
    x_free, y_free = ("".join(n for n in p.names if n not in q.names) for p, q in ((x, y), (y, x)))
    names = batch + x_free + y_free
    if names != output and output[-1:] in tuple(x_free):
        # In the other order the last axis is already in place, and often all of them.
        x, y, names, recipe = y, x, batch + y_free + x_free, recipe and recipe.swapped()
    contracted = [n for n in x.names if n not in output]
    numbers: Any = [[[t.names.index(n) for n in ns] for t in (x, y)] for ns in (contracted, batch)]
    if out_sharding is not None:
        out_sharding = _permuted(out_sharding, [output.index(n) for n in names])
    result = dot_general(
        x.array,
        y.array,
        numbers,
        precision,
        dtype,
        out_sharding=out_sharding,
        recipe=recipe,
        key=key,
    )
    return _Term(lax.transpose(result, [names.index(n) for n in output]), output, position)


def _without_broadcasts(term: _Term, other: _Term, dtype: Any) -> _Term:
    own, others = (dict(zip(t.names, t.array.shape, strict=True)) for t in (term, other))
    return _keeping(term, [n for n in own if own[n] != 1 or others.get(n, 1) == 1], dtype)


def _keeping(term: _Term, kept: Container[str], dtype: Any) -> _Term:
    names = "".join(n for n in dict.fromkeys(term.names) if n in kept)
    return term if names == term.names else _reduced(term, names, dtype)


def _permuted(sharding: Any, order: list[int]) -> Any:
    if not isinstance(sharding, PartitionSpec):
        return sharding.update(spec=_permuted(sharding.spec, order))
    axes = [*sharding.partitions, *[None] * len(order)]
    return sharding.update(partitions=[axes[i] for i in order])
