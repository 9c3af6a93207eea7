"""The Lt matmul and transform against float64, with layouts written from the vendors' formulas."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from handle_oracle import op
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import Buffer, aclblas, cublas
from jblas.handle.vendors.huawei import ACLBLAS
from jblas.handle.vendors.nvidia import CUBLAS

M, N, K = 10, 6, 64
E4M3, E5M2, FP4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
rng = np.random.default_rng(0)


def random(*shape, dtype="float32"):
    x = rng.standard_normal((2, *shape))
    return (x[0] + 1j * x[1] if "complex" in dtype else x[0] * (9 if "int" in dtype else 1)).astype(
        dtype
    )


def wide(x):
    return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def places(order, rows, cols):
    """A leading dimension with some padding, and the offset of each element."""
    r, c = np.indices((rows, cols))
    if order in ("COL", "ROW"):
        ld = (rows if order == "COL" else cols) + 2
        return ld, r + ld * c if order == "COL" else ld * r + c
    ld, within = 32 * 32 * -(-rows // 32), c % 32
    if order == "COL32":
        within = 32 * r + within
    elif order == "COL4_4R2_8C":
        within = 256 * (r // 8) + 128 * (r % 2) + 16 * (within // 4) + 4 * (r % 8 // 2) + c % 4
    else:
        within = 1024 * (r // 32) + ((r % 8 // 2 * 4 + r % 32 // 8) * 2 + r % 2) * 32 + within
    return ld, ld * (c // 32) + within


class Lt:
    """One vendor's calls, with names in place of integers."""

    def __init__(self, name="cublas"):
        self.module, self.vendor = (cublas, CUBLAS) if name == "cublas" else (aclblas, ACLBLAS)
        self.name, self.handle = name, self("Create", name=name)

    def __call__(self, function, *arguments, name=None):
        found = getattr(self.module, f"{name or self.name}Lt{function}")(*arguments)
        if not isinstance(found, tuple):
            return found
        assert not found[0], found[0]
        return found[1]

    def constant(self, name):
        return getattr(self.module, f"{self.name.upper()}{name}".upper())

    def type(self, dtype):
        return self.vendor["type"].number(dtype)

    def set(self, kind, desc, **attributes):
        prefix = {"MatrixLayout": "MATRIX_LAYOUT", "MatmulDesc": "MATMUL_DESC"}.get(kind)
        prefix = prefix or ("MATMUL_PREF" if "Pref" in kind else "MATRIX_TRANSFORM_DESC")
        for name, value in attributes.items():
            if isinstance(value, str):
                group = "_OP" if name.startswith("trans") else f"LT_{name}"
                group = "LT_MATMUL_MATRIX_SCALE" if name.endswith("scale_mode") else group
                value = self.constant(f"{group}_{value}")
            attribute = self.constant(f"LT_{prefix}_{name}")
            assert not self(f"{kind}SetAttribute", desc, attribute, value, 8)
            found = self(f"{kind}GetAttribute", desc, attribute)
            assert found is value or found == value
        return desc

    def desc(self, compute="32F", scale="float32", **attributes):
        desc = self("MatmulDescCreate", self.constant(f"_COMPUTE_{compute}"), self.type(scale))
        return self.set("MatmulDesc", desc, **attributes)

    def matrix(self, values, order="COL"):
        return Matrix(self, values, order)

    def matmul(self, desc, alpha, a, b, beta, c, d, *more):
        c = (c.pointer, c.layout) if c else (None, None)
        matrices = a.pointer, a.layout, b.pointer, b.layout, beta, *c, d.pointer, d.layout
        return self("Matmul", self.handle, desc, alpha, *matrices, *more)


class Matrix:
    def __init__(self, lt, values, order):
        self.values, (*batch, rows, cols) = wide(values), values.shape
        ld, index = places(order, rows, cols)
        stride = ld * (max(rows, cols) + 1)
        self.index = index + stride * np.arange(batch[0])[:, None, None] if batch else index
        self.memory = np.full(stride * (batch[0] if batch else 1), 3).astype(values.dtype)
        self.memory[self.index] = values
        codes = self.memory.view(np.uint8)
        self.pointer = Buffer(codes[::2] | codes[1::2] << 4 if values.dtype == FP4 else self.memory)
        self.layout = lt("MatrixLayoutCreate", lt.type(values.dtype), rows, cols, ld)
        batching = {"batch_count": batch[0], "strided_batch_offset": stride} if batch else {}
        lt.set("MatrixLayout", self.layout, order=order, **batching)

    def check(self, expected):
        found = np.asarray(self.pointer)
        eps = 0 if found.dtype.kind == "i" else max(float(ml_dtypes.finfo(found.dtype).eps) / 2, 0)
        atol = eps and 1e-14 if found.real.dtype == float else eps and 2e-6
        assert_allclose(wide(found[self.index]), expected, eps, atol * abs(expected).max())
        found[self.index] = self.memory[self.index]
        assert found.tobytes() == self.memory.tobytes()


def plain_problem(lt, order="COL", dtype="float32", out="float32", batch=()):
    a, b = lt.matrix(random(*batch, M, K, dtype=dtype)), lt.matrix(random(K, N, dtype=dtype))
    return a, b, lt.matrix(random(*batch, M, N, dtype=out), order)


@pytest.mark.parametrize("vendor", ["cublas", "aclblas"])
def test_every_order_and_transposition(vendor, residence):
    lt = Lt(vendor)
    cases = list(itertools.product(*[["COL", "ROW"]] * 4, "NTC", "NTC"))
    for *orders, transa, transb in (cases[i] for i in rng.permutation(len(cases))[:6]):
        values = [random(*shape, dtype="complex64") for shape in ((M, K), (K, N), (M, N), (M, N))]
        stored = op(values[0], transa), op(values[1], transb), *values[2:]
        a, b, c, d = map(lt.matrix, stored, orders)
        assert not lt.matmul(
            lt.desc(scale="complex64", transa=transa, transb=transb), 2j, a, b, -1, c, d
        )
        d.check(2j * wide(values[0]) @ values[1] - c.values)


@pytest.mark.parametrize(
    ("compute", "scale", "dtype", "c_type", "d_type"),
    [
        ("32F", "float32", "bfloat16", "float32", "bfloat16"),
        ("32F", "float32", "float16", "float16", "float32"),
        ("16F", "float16", "float16", "float16", "float16"),
        ("64F", "float64", "float64", "float64", "float64"),
        ("32I", "int32", "int8", "int32", "int32"),
    ],
)
def test_types_batches_and_working_in_place(compute, scale, dtype, c_type, d_type):
    lt = Lt()
    a, b, c = plain_problem(lt, dtype=dtype, out=c_type, batch=(2,))
    d = c if c_type == d_type else lt.matrix(random(2, M, N, dtype=d_type))
    assert not lt.matmul(lt.desc(compute, scale), 2, a, b, 3, c, d)
    d.check(2 * a.values @ b.values + 3 * c.values)


def test_pointer_arrays_and_a_broadcast_c():
    lt = Lt()
    a, b, d = plain_problem(lt, batch=(2,))
    c = lt.matrix(random(M, N))
    lt.set("MatrixLayout", c.layout, ld=0)
    lt.set("MatrixLayout", a.layout, batch_mode="POINTER_ARRAY")
    a.pointer = [a.pointer + len(a.pointer) // 2, a.pointer]
    assert not lt.matmul(lt.desc(), 1, a, b, 1, c, d)
    d.check(a.values[::-1] @ b.values + c.values[:, :1])


@pytest.mark.parametrize("order", ["COL4_4R2_8C", "COL32_2R_4R4"])
def test_int8_in_tiles_saturates(order, residence):
    lt = Lt()
    a, b = (
        lt.matrix(random(35, 40, dtype="int8"), "COL32"),
        lt.matrix(random(37, 40, dtype="int8"), order),
    )
    d = lt.matrix(random(35, 37, dtype="int8"), "COL32")
    assert not lt.matmul(lt.desc("32I", transb="T"), 0.25, a, b, 0, None, d)
    d.check(np.clip(np.rint(a.values @ b.values.T / 4), -128, 127))


FORWARD = {
    "BIAS": lambda t: t,
    "RELU": lambda t: np.maximum(t, 0),
    "GELU": gelu,
    "SIGMOID": lambda t: 1 / (1 + np.exp(-t)),
    "SWISH": lambda t: t / (1 + np.exp(-t)),
    "CLAMP": lambda t: np.clip(t, -1, 2),
}


@pytest.mark.parametrize(
    ("vendor", "order", "epilogue"),
    [
        *(
            ("cublas", "COL", x)
            for x in ("BIAS", "RELU_BIAS", "GELU", "RELU_AUX_BIAS", "GELU_AUX_BIAS")
        ),
        *(
            ("aclblas", "ROW", x)
            for x in ("SIGMOID", "SWISH_BIAS_EXT", "CLAMP_AUX_BIAS_EXT", "RELU_AUX")
        ),
    ],
)
def test_forward_epilogues(vendor, order, epilogue):
    lt, bias = Lt(vendor), random(M)
    a, b, d = plain_problem(lt, order)
    is_mask = epilogue.startswith("RELU")
    aux = Buffer(np.full(128 * M, 255, np.uint8 if is_mask else np.float32))
    clamp = (
        {"epilogue_act_arg0_ext": -1.0, "epilogue_act_arg1_ext": 2.0} if "CLAMP" in epilogue else {}
    )
    desc = lt.desc(
        epilogue=epilogue, bias_pointer=bias, epilogue_aux_pointer=aux, epilogue_aux_ld=128, **clamp
    )
    assert not lt.matmul(desc, 0.5, a, b, 1, d, d)
    t = 0.5 * a.values @ b.values + d.values + bias[:, None] * ("BIAS" in epilogue)
    d.check(FORWARD[epilogue.split("_")[0]](t))
    found = np.unpackbits(np.asarray(aux), bitorder="little") if is_mask else np.asarray(aux)
    expected, lines = (
        np.full_like(found, 1 if is_mask else 255).reshape(-1, 128),
        t if order == "ROW" else t.T,
    )
    if "AUX" in epilogue:
        expected[: len(lines), : lines.shape[1]] = lines > 0 if is_mask else lines
    assert_allclose(found, expected.ravel(), 0, 1e-5)


@pytest.mark.parametrize("epilogue", ["DRELU_BGRAD", "DGELU", "DGELU_BGRAD", "BGRADA", "BGRADB"])
def test_gradient_epilogues(epilogue):
    lt, x, sums = Lt(), random(N, 128), Buffer.zeros(2 * M)
    a, b, d = plain_problem(lt, batch=(2,))
    aux = np.packbits(x > 0, bitorder="little") if "RELU" in epilogue else x
    desc = lt.desc(
        epilogue=epilogue,
        epilogue_aux_pointer=aux,
        epilogue_aux_ld=128,
        bias_pointer=sums,
        bias_batch_stride=M,
    )
    assert not lt.matmul(desc, 1, a, b, 0, None, d)
    x = wide(x)[:, :M].T
    slope = {"DREL": x > 0, "DGEL": (gelu(x + 1e-6) - gelu(x - 1e-6)) / 2e-6}.get(epilogue[:4], 1)
    d.check(gradient := a.values @ b.values * slope)
    expected = {
        "DGELU": np.zeros(M),
        "BGRADA": a.values.sum(-1),
        "BGRADB": np.pad(b.values.sum(0), (0, M - N)),
    }
    expected = np.broadcast_to(expected.get(epilogue, gradient.sum(-1)), (2, M))
    assert_allclose(sums, expected.ravel(), 0, 2e-5)


def test_fp8_scales_and_amax(residence):
    lt, amax, aux = Lt(), Buffer.zeros(2), Buffer.zeros(16 * N, "float16")
    a, b = lt.matrix(random(K, M, dtype=E4M3)), lt.matrix(random(K, N, dtype=E5M2))
    c, d = lt.matrix(random(M, N, dtype="bfloat16")), lt.matrix(random(M, N, dtype=E4M3))
    scales = Buffer(np.array([2, 0.25, 3, 100, 0.5], np.float32))
    names = "a", "b", "c", "d", "epilogue_aux"
    desc = lt.desc(
        transa="T",
        epilogue="GELU_AUX",
        epilogue_aux_pointer=aux,
        epilogue_aux_ld=16,
        amax_d_pointer=amax,
        epilogue_aux_amax_pointer=amax + 1,
        **{f"{name}_scale_pointer": scales + i for i, name in enumerate(names)},
    )
    assert not lt.matmul(desc, 1, a, b, 1, c, d)
    t = 0.5 * a.values.T @ b.values + 3 * c.values
    assert_allclose(
        wide(np.asarray(d.pointer)[d.index]), np.minimum(100 * gelu(t), 448), 2**-4, 2**-9
    )
    assert_allclose(amax, [abs(gelu(t)).max(), abs(t).max()], 1e-6)
    assert_allclose(np.asarray(aux).reshape(N, 16)[:, :M], t.T / 2, 2**-10)


def test_vectors_of_factors_and_of_scales():
    lt, (alpha, beta, rows), columns = Lt(), random(3, M), random(N)
    a, b, d = plain_problem(lt, dtype=E4M3)
    modes = {f"{x}_scale_mode": "OUTER_VEC_32F" for x in "ab"}
    desc = lt.desc(
        pointer_mode="DEVICE_VECTOR", a_scale_pointer=rows, b_scale_pointer=columns, **modes
    )
    assert not lt.matmul(desc, alpha, a, b, beta, d, d)
    d.check(
        wide(alpha * rows)[:, None] * (a.values @ b.values) * columns + beta[:, None] * d.values
    )


def scale_bytes(vendor, scales, k_is_contiguous):
    """From `[lines, blocks]`, with NaN's byte as padding."""
    r, c = np.indices(scales.shape)
    lines, blocks = scales.shape
    if vendor == "cublas":
        across = -(-blocks // 4)
        index = 512 * (across * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        size = 512 * across * -(-lines // 128)
    else:
        pairs = -(-blocks // 2)
        index = 2 * (r * pairs + c // 2 if k_is_contiguous else c // 2 * lines + r) + c % 2
        size = 2 * lines * pairs
    stored = np.full(size, 255, np.uint8)
    stored[index] = scales
    return stored


@pytest.mark.parametrize(
    ("vendor", "dtype", "mode", "trans", "out"),
    [
        ("cublas", E4M3, "VEC32_UE8M0", "TN", "bfloat16"),
        ("cublas", FP4, "VEC32_UE8M0", "NT", "float32"),
        ("cublas", FP4, "VEC16_UE4M3", "TN", "float32"),
        ("aclblas", E5M2, None, "NN", "float32"),
        ("aclblas", FP4, None, "TT", "bfloat16"),
    ],
)
def test_block_scaled_operands(vendor, dtype, mode, trans, out):
    lt, m, k, order = Lt(vendor), 130, 160, "COL" if vendor == "cublas" else "ROW"
    block = 16 if mode == "VEC16_UE4M3" else 32
    attributes, operands, values = {}, [], []
    for key, lines, flag in (("a", m, trans[0]), ("b", N, trans[1])):
        x, scales = (
            random(lines, k, dtype=dtype),
            rng.integers(120, 126, (lines, k // block), np.uint8),
        )
        factors = wide(scales.view(E4M3)) if block == 16 else 2.0 ** (scales - 127.0)
        values.append(wide(x) * np.repeat(factors, block, 1))
        is_by_line = (flag == "N") == (key == "a")
        operands.append(lt.matrix(x if is_by_line else x.T, order))
        attributes[f"{key}_scale_pointer"] = scale_bytes(vendor, scales, is_by_line)
        attributes |= {f"trans{key}": flag} | ({f"{key}_scale_mode": mode} if mode else {})
    c, d = (lt.matrix(random(m, N, dtype=x), order) for x in ("float32", out))
    desc = lt.desc(**attributes)
    assert not lt.matmul(desc, 2, *operands, 1, c, d)
    d.check(2 * values[0] @ values[1].T + c.values)
    lt.set("MatmulDesc", desc, b_scale_pointer=None)
    assert lt.matmul(desc, 2, *operands, 1, c, d).argument == "b_scale_pointer"


def test_heuristics_give_the_kernels_and_an_algo_selects_one():
    lt = Lt()
    a, b, d = (lt.matrix(random(*shape)) for shape in ((96, 128), (128, 80), (96, 80)))
    desc, preference, workspace = (
        lt.desc(),
        lt("MatmulPreferenceCreate"),
        Buffer.zeros(1 << 24, "uint8"),
    )

    def heuristics(cap, count=9):
        lt.set("MatmulPreference", preference, max_workspace_bytes=cap)
        layouts = a.layout, b.layout, d.layout, d.layout
        return lt("MatmulAlgoGetHeuristic", lt.handle, desc, *layouts, preference, count)

    def kernel(*more):
        def call(values):
            d.pointer, original = Buffer(values), d.pointer
            assert not lt.matmul(desc, 1, a, b, 0, None, d, *more)
            d.pointer, result = original, d.pointer.array()
            return result

        return jblas.explain(call, jnp.asarray(d.memory)).choices[0].kernel

    results = heuristics(workspace.nbytes)
    assert {"blocked", "openblas", "xla"} <= {x.algo.kernel for x in results}
    assert heuristics(workspace.nbytes, 1) == results[:1] and results[0].algo.kernel == kernel()
    assert heuristics(0) == [x for x in results if not x.workspaceSize] != results
    for result in results:
        assert kernel(result.algo, workspace, result.workspaceSize) == result.algo.kernel
        assert result.algo == lt("MatmulAlgoInit", lt.handle, 68, 0, 0, 0, 0, 0, result.algo.id)
    largest = max(results, key=lambda x: x.workspaceSize)
    assert (
        lt.matmul(desc, 1, a, b, 0, None, d, largest.algo, None, 0, 0).argument == "workspace_size"
    )
    assert not lt.matmul(desc, 1, a, b, 0, None, d, largest.algo, workspace, workspace.nbytes, 0)
    d.check(a.values @ b.values)


def test_under_grad():
    lt = Lt()
    a, b, d = plain_problem(lt)

    def loss(bias):
        d.pointer = Buffer(d.memory)
        assert not lt.matmul(lt.desc(epilogue="RELU_BIAS", bias_pointer=bias), 1, a, b, 0, None, d)
        return d.pointer.array().sum()

    assert_array_equal(jax.jit(jax.grad(loss))(jnp.zeros(M)), (a.values @ b.values > 0).sum(1))


@pytest.mark.parametrize("vendor", ["cublas", "aclblas"])
def test_transform(vendor):
    lt = Lt(vendor)
    desc = lt.set(
        "MatrixTransformDesc", lt("MatrixTransformDescCreate", lt.type("float32")), transb="T"
    )
    a, b = (
        lt.matrix(random(2, 9, 34, dtype="int8"), "COL32"),
        lt.matrix(random(34, 9, dtype="float16"), "ROW"),
    )
    c = lt.matrix(random(2, 9, 34))
    assert not lt(
        "MatrixTransform",
        lt.handle,
        desc,
        2,
        a.pointer,
        a.layout,
        -1,
        b.pointer,
        b.layout,
        c.pointer,
        c.layout,
        0,
    )
    c.check(2 * a.values - b.values.T)
    c = lt.matrix(random(2, 9, 34, dtype="int8"), "COL4_4R2_8C")
    assert not lt(
        "MatrixTransform",
        lt.handle,
        desc,
        1,
        a.pointer,
        a.layout,
        0,
        None,
        None,
        c.pointer,
        c.layout,
        0,
    )
    c.check(a.values)


@pytest.mark.parametrize(
    ("status", "argument", "attributes", "layout"),
    [
        (7, "Bdesc", {"transb": "T"}, {}),
        (7, "Ddesc", {}, {"ld": M - 1}),
        (7, "D", {}, {"ld": 99}),
        (7, "D", {}, {"batch_count": 2}),
        (7, "bias_pointer", {"epilogue": "BIAS"}, {}),
        (7, "epilogue_aux_ld", {"epilogue": "GELU_AUX"}, {}),
        (15, "epilogue", {"epilogue": "RELU"}, {"order": "ROW"}),
        (15, "Cdesc", {}, {"type": cublas.CUDA_R_64F}),
        (15, "Adesc", {"compute": "64F"}, {}),
        (15, "a_scale_mode", {"a_scale_mode": "VEC32_UE8M0"}, {}),
        (15, "transc", {"transc": "T"}, {}),
    ],
)
def test_refusals(status, argument, attributes, layout):
    lt = Lt()
    a, b, d = plain_problem(lt)
    lt.set("MatrixLayout", d.layout, **layout)
    found = lt.matmul(lt.desc(**attributes), 1, a, b, 0, None, d)
    assert (found, found.argument) == (status, argument)
    d.check(d.values)


def test_a_destroyed_descriptor():
    lt = Lt("aclblas")
    a, b, d = plain_problem(lt)
    assert not lt("MatrixLayoutDestroy", b.layout)
    assert "destroyed" in lt.matmul(lt.desc(), 1, a, b, 0, None, d).message
