"""`dot_general` and `einsum` against NumPy in float64, and against JAX's types."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from quantized_oracle import assert_close, normal, primitives_of, rounded

import jblas
from jblas import mx

MATMUL = (((1,), (0,)), ((), ()))


def random_contraction(seed):
    """Two shapes, with dimension numbers and the subscripts that say the same."""
    rng = np.random.default_rng(seed)
    batch, contracted, rows, columns = (
        list(names[: rng.integers(3)]) for names in ("ab", "kl", "mn", "pq")
    )
    sizes = dict(zip("abklmnpq", rng.choice([1, 2, 3, 5], 8).tolist(), strict=True))
    sides = ["".join(rng.permutation(batch + contracted + free)) for free in (rows, columns)]
    numbers = [[[side.index(n) for n in names] for side in sides] for names in (contracted, batch)]
    output = batch + [n for side in sides for n in side if n in rows + columns]
    shapes = [tuple(sizes[n] for n in side) for side in sides]
    return shapes, numbers, f"{sides[0]},{sides[1]}->{''.join(output)}"


def exact(subscripts, *arrays):
    return np.einsum(subscripts, *(np.asarray(x, np.float64) for x in arrays))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(i, marks=pytest.mark.thorough) for i in range(8, 50))]
)
def test_any_dimension_numbers(seed):
    shapes, numbers, subscripts = random_contraction(seed)
    a, b = normal(*shapes)
    left, right, output = subscripts.replace("->", ",").split(",")
    shuffled = f"{left},{right}->{''.join(np.random.default_rng(seed).permutation(list(output)))}"
    (g,) = normal(exact(subscripts, a, b).shape, seed=1)

    @jax.jit
    def run(a, b):
        out, pull = jax.vjp(lambda a, b: jblas.dot_general(a, b, numbers), a, b)
        return out, *pull(g), jblas.einsum(shuffled, a, b)

    wanted = (
        exact(subscripts, a, b),
        exact(f"{output},{right}->{left}", g, b),
        exact(f"{left},{output}->{right}", a, g),
        exact(shuffled, a, b),
    )
    for x, y in zip(run(a, b), wanted, strict=True):
        assert_close(x, y)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("...ij, ...jk -> ...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk->ik", [(3, 1), (4, 5)]),
        ("iij,jkl->ki", [(3, 3, 4), (4, 5, 2)]),
        ("ij->", [(3, 4)]),
        (",i->i", [(), (4,)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,jk->ik", [(3, 0), (0, 5)]),
        ("bi,ij,bj,k->kb", [(6, 3), (3, 4), (6, 4), (2,)]),
    ],
)
def test_subscripts(subscripts, shapes):
    arrays = normal(*shapes)
    for optimize in ("auto", False) if len(arrays) > 2 else ("auto",):
        got = jax.jit(functools.partial(jblas.einsum, subscripts, optimize=optimize))(*arrays)
        assert_close(got, exact(subscripts, *arrays))


def test_subscripts_as_lists():
    a, b = normal((3, 4), (4, 5))
    assert_close(jblas.einsum(a, [0, 1], b, [1, 2], [2, 0]), exact("ij,jk->ki", a, b))


@pytest.mark.parametrize(
    "subscripts",
    ["btk,kn->btn", "btk,nk->btn", "km,kn->nm", "btk,khd->bthd", "bthd,hdn->btn", "etk,enk->etn"],
)
def test_transposes_become_flags(subscripts):
    arrays = [np.ones((2,) * len(side), "f") for side in subscripts.split("->")[0].split(",")]
    names = list(
        primitives_of(jax.make_jaxpr(functools.partial(jblas.einsum, subscripts))(*arrays))
    )
    assert names.count("jblas_gemm") == 1 and not {"transpose", "dot_general"} & set(names)


def test_a_transposed_mx_view_is_not_copied():
    x, w = normal((3, 64), (5, 64))
    jaxpr = jax.make_jaxpr(lambda w: jblas.dot_general(x, w.T, MATMUL))(mx.quantize(w, "mxfp4"))
    assert "transpose" not in primitives_of(jaxpr)


def test_types_are_jaxs(x64):
    dtypes = ["float32", "bfloat16", "float64", "complex64", "int8", "int32", "float8_e4m3fn"]
    cases = [(x, x, None) for x in (*dtypes, "bool")]
    cases += [("float32", x, None) for x in dtypes[1:4]]
    cases += [("bfloat16", "bfloat16", "float32"), ("float32", "float32", "float64")]
    cases += [("int8", "int8", "int32"), ("float8_e4m3fn", "float8_e5m2", "float32")]
    pairs = [
        [
            functools.partial(f, dimension_numbers=MATMUL)
            for f in (jblas.dot_general, lax.dot_general)
        ],
        [functools.partial(f, "ij,jk->ik") for f in (jblas.einsum, jnp.einsum)],
    ]
    for (*types, preferred), functions in itertools.product(cases, pairs):
        arrays = [jax.ShapeDtypeStruct((4, 4), jnp.dtype(dtype)) for dtype in types]
        own, jaxs = (
            jax.eval_shape(functools.partial(f, preferred_element_type=preferred), *arrays)
            for f in functions
        )
        assert own == jaxs
    weak = jnp.full((4, 4), 1.0)
    assert jblas.einsum("ij,jk", weak, weak).weak_type


def test_a_wider_result_is_computed_as_wide(x64):
    a, b = normal((3, 50), (50, 5))
    assert_close(jblas.dot_general(a, b, MATMUL, None, "float64"), exact("ij,jk", a, b), 1e-14)
    a, b = a + 1j * a[::-1], b - 1j * b[::-1]
    assert_close(jblas.dot_general(a, b, MATMUL, None, "complex128"), a.astype("D") @ b, 1e-14)
    ints = np.full((2, 2), 2**20 + 1, np.int32)
    assert (jblas.dot_general(ints, ints, MATMUL, None, "int64") == 2 * (2**20 + 1) ** 2).all()


def test_a_weak_operand_is_not_narrowed():
    third, ones = jnp.full((2, 3), 1 / 3), jnp.ones((3, 2), jnp.bfloat16)
    assert_close(jblas.dot_general(third, ones, MATMUL), np.ones((2, 2)))


def test_precision_defaults_to_jaxs():
    def traced(precision=None):
        a = np.ones((4, 4), "f")
        return str(jax.make_jaxpr(lambda: jblas.dot_general(a, a, MATMUL, precision))())

    assert "precision=default" in traced()
    assert "precision=tf32" in traced([lax.Precision.HIGH] * 2)
    assert "BF16_BF16_F32" in traced(lax.DotAlgorithmPreset.BF16_BF16_F32)
    with jax.default_matmul_precision("highest"):
        assert "precision=full" in traced()


@pytest.mark.parametrize(
    ("subscripts", "shapes", "axis", "format", "stays_packed"),
    [
        ("btk,khd->bthd", [(2, 3, 40), (40, 2, 3)], 0, "mxfp4", True),
        ("bhd,hdn->bn", [(3, 2, 32), (2, 32, 5)], 1, "mxfp4", True),
        ("bdh,nhd->nb", [(3, 32, 2), (5, 2, 32)], 2, "nvfp4", False),
        ("etk,enk->etn", [(2, 3, 40), (2, 5, 40)], 2, "nvfp4", True),
        ("bk,kn->bn", [(3, 5), (5, 40)], 1, "mxfp8_e4m3", True),
        ("bhd,hdn->bn", [(3, 2, 20), (2, 20, 5)], 1, "mxfp4", False),
        ("etk,enk->etn", [(2, 3, 4), (2, 5, 4)], 0, "mxfp4", False),
    ],
)
def test_an_mx_weight(subscripts, shapes, axis, format, stays_packed):
    x, w = normal(*shapes)
    packed = mx.quantize(w, format, axis)
    product = jax.jit(functools.partial(jblas.einsum, subscripts))
    assert_close(product(x, packed), exact(subscripts, x, rounded(w, format, axis)))
    assert (f"={format}[" in jblas.explain(product, x, packed)) == stays_packed
    assert jax.eval_shape(product, x.astype(jnp.bfloat16), packed).dtype == jnp.bfloat16


@pytest.mark.parametrize("output", ["btn", "nbt"])
def test_a_recipe_keeps_its_sides(output):
    x, w, g = normal((2, 5, 2, 20), (2, 20, 7), (10, 7))
    recipe = mx.Recipe("mxfp8_e4m3", "mxfp4", "mxfp8_e5m2")

    def own(x, w):
        out = jblas.einsum(f"bthd,hdn->{output}", x, w, recipe=recipe)
        return jnp.einsum(f"{output}->btn", out).reshape(10, 7)

    def flat(x, w):
        return mx.matmul(x.reshape(10, 40), w.reshape(40, 7), recipe)

    def results(f):
        out, pull = jax.vjp(f, x, w)
        return out, *pull(g)

    for got, wanted in zip(*jax.jit(lambda: (results(own), results(flat)))(), strict=True):
        assert_close(got, wanted)


def test_a_recipe_leaves_a_frozen_weight_as_it_is():
    x, w, g = normal((5, 40), (40, 7), (5, 7))
    recipe = mx.Recipe("mxfp8_e4m3", "mxfp8_e4m3", "mxfp8_e5m2", hadamard=True)
    packed, values = mx.quantize(w, "mxfp4", 0), rounded(w, "mxfp4", 0)
    out, pull = jax.vjp(lambda x: jblas.dot_general(x, packed, MATMUL, recipe=recipe), x)
    assert_close(out, rounded(x, "mxfp8_e4m3", 1) @ values)
    assert_close(pull(g)[0], rounded(g, "mxfp8_e5m2", 1) @ values.T)


@pytest.mark.parametrize(
    ("subscripts", "specs", "out_sharding"),
    [
        ("btk,khd->bthd", [P("x"), P(None, "y")], None),
        ("btk,kn->btn", [P("x", "y"), P()], None),
        ("bthd,hdn->tbn", [P("x", None, "y"), P("y")], P(None, "x")),
        ("bk,kn,nm->bm", [P("x"), P(None, "y"), P("y")], P("x")),
    ],
)
def test_explicit_sharding_is_as_in_jax(subscripts, specs, out_sharding):
    arrays = normal(*((4,) * len(side) for side in subscripts.split("->")[0].split(",")))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        placed = jax.device_put(arrays, specs)
        own, jaxs = (
            functools.partial(f, subscripts, out_sharding=out_sharding)
            for f in (jblas.einsum, jnp.einsum)
        )
        program = jax.jit(own).lower(*placed).compile()
        got = program(*placed)
        assert jax.typeof(got) == jax.make_jaxpr(jaxs)(*placed).out_avals[0]
        assert "all-gather" not in program.as_text() and "all-to-all" not in program.as_text()
        gradients = [
            jax.jit(jax.grad(lambda xs, f=f: (f(*xs) ** 2).sum()))(placed) for f in (own, jaxs)
        ]
    assert_close(got, exact(subscripts, *arrays))
    for x, y in zip(*gradients, strict=True):
        assert x.sharding == y.sharding
        assert_close(x, y, 1e-5)


def test_symbolic_shapes():
    x, w = normal((3, 2, 8), (8, 2, 5))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 8"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jblas.einsum("btk,khd->bthd", x, w)))(shape)
    assert_close(exported.call(x), exact("btk,khd->bthd", x, w))


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jblas.dot_general(ONES, ONES[:3], MATMUL), "contracting dimensions"),
        (lambda: jblas.dot_general(ONES, [[1.0]], MATMUL), "rhs must be a JAX or NumPy array"),
        (lambda: jblas.dot_general(ONES, ONES, MATMUL, "roughly"), "precision must be"),
        (lambda: jblas.dot_general(ONES, ONES * 1j, MATMUL, recipe=mx.Recipe()), "complex64"),
        (lambda: jblas.dot_general(ONES, ONES, MATMUL, recipe="mxfp4"), "mx.Recipe"),
        (lambda: jblas.einsum("ij,jk", ONES, ONES[:3]), "'j' has several sizes"),
        (lambda: jblas.einsum("ij,j", ONES, ONES), "operand 1 has shape"),
        (lambda: jblas.einsum("ij,jk->iz", ONES, ONES), "'z'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
