"""Random calls of any routine of the table, with their answers from NumPy in float64.

Whatever a routine must not read is NaN, and whatever it must not write has to stay as it was.
"""

import types

import numpy as np

from jblas.handle.parameters import FLAGS, kind_of
from jblas.handle.types import COMPLEX_INT8, type_of

LAPACK = ("getrf", "getrs", "getri", "matinv", "geqrf", "gels")
SCALAR = ("rotg", "rotmg")
OFFSET = 3


def op(x, trans):
    return {"N": x, "T": x.T, "C": x.conj().T}[trans]


def stored_places(name, p, n):
    """For each entry of the n x n matrix, whether it is stored, and its index in the storage."""
    i, j = np.indices((n, n))
    is_stored = i >= j if p.uplo == "L" else i <= j
    if name[1] == "b":
        return is_stored & (abs(i - j) <= p.k), (i - j + p.k * (p.uplo == "U"), j)
    if name[1] == "p":
        return is_stored, (np.cumsum(is_stored.T).reshape(n, n).T - 1,)
    return is_stored, (i, j)


def full_matrix(name, p, a, n):
    """Also spoils the entries of `a` that are not read."""
    if name == "gbmv":
        i, j = np.indices((p.m, p.n))
        is_read, index = (i - j <= p.kl) & (j - i <= p.ku), (p.ku + i - j, j)
    else:
        is_read, index = stored_places(name, p, n)
    is_unit = getattr(p, "diag", "N") == "U"
    is_read = is_read & ~np.eye(*is_read.shape, dtype=bool) if is_unit else is_read
    index = tuple(x[is_read] for x in index)
    if name[0] == "t" and p.is_fresh:
        a[index] = a[index] / n + 2 * np.eye(n)[is_read]
    full, kept = np.zeros(is_read.shape, complex), a[index]
    full[is_read], a[...] = kept, np.nan
    a[index] = kept
    if name[0] in "sh":
        full = full + op(full - np.diag(full.diagonal()), "T" if name[0] == "s" else "C")
        full = full - np.diag(full.diagonal().imag * 1j * (name[0] == "h"))
    return full + np.eye(n) if is_unit else full


def updated(name, p, old, change, beta=1):
    is_stored, index = stored_places(name, p, p.n)
    index, new = tuple(x[is_stored] for x in index), old.astype(complex)
    values = change[is_stored] + beta * new[index]
    is_real = (name[0] == "h") & np.eye(p.n, dtype=bool)[is_stored]
    new[index] = np.where(is_real, values.real, values)
    return new


def answer(name, p, given):
    """Returns what an operation writes. `given` has each operand as a vector or a matrix."""
    square = "A" if "A" in given else "AP"
    order = p.m if getattr(p, "side", "") == "L" else p.n
    is_structured = name[0] in "sht" and name[2:] in ("mv", "sv", "mm", "sm")
    a = full_matrix(name, p, given[square], order) if is_structured or name == "gbmv" else None
    v = types.SimpleNamespace(**{n: np.asarray(x).astype(complex) for n, x in given.items()})
    t = "C" if name[0] == "h" or name == "gerc" else "T"
    size = abs(v.x.real) + abs(v.x.imag) if "x" in given else None
    if name in ("gemv", "gemm", "gemm3m"):
        a = v.A
    if name.endswith("mv") and name[0] != "t":
        return {"y": v.alpha * op(a, getattr(p, "trans", "N")) @ v.x + v.beta * v.y}
    if is_structured and name[0] == "t":
        a = np.linalg.inv(op(a, p.trans)) if name[2] == "s" else op(a, p.trans)
        if "x" in given:
            return {"x": a @ v.x}
        return {"B" if name == "trsm" else "C": v.alpha * (a @ v.B if p.side == "L" else v.B @ a)}
    if is_structured:
        return {"C": v.alpha * (a @ v.B if p.side == "L" else v.B @ a) + v.beta * v.C}
    if name[0] in "sh" and name[2] == "r":
        if "x" in given:
            x, y = v.x[:, None], getattr(v, "y", v.x)[:, None]
        else:
            x, y = (op(m, "N" if p.trans == "N" else t) for m in (v.A, getattr(v, "B", v.A)))
        change = v.alpha * x @ op(y, t)
        change = change + op(change, t) if "2" in name else change
        target = "C" if "C" in given else square
        return {target: updated(name, p, getattr(v, target), change, getattr(v, "beta", 1))}
    if name == "tpttr":
        is_stored, index = stored_places("tp", p, p.n)
        return {"A": np.where(is_stored, v.AP[index], v.A)}
    return {
        "dot": lambda: {"result": v.x @ v.y},
        "dotc": lambda: {"result": v.x.conj() @ v.y},
        "nrm2": lambda: {"result": np.linalg.norm(v.x)},
        "asum": lambda: {"result": size.sum()},
        "iamax": lambda: {"result": size.argmax() + 1},
        "iamin": lambda: {"result": size.argmin() + 1},
        "axpy": lambda: {"y": v.alpha * v.x + v.y},
        "scal": lambda: {"x": v.alpha * v.x},
        "copy": lambda: {"y": v.x},
        "swap": lambda: {"x": v.y, "y": v.x},
        "rot": lambda: {"x": v.c * v.x + v.s * v.y, "y": v.c * v.y - v.s.conj() * v.x},
        "rotm": lambda: dict(zip("xy", v.param[1:].reshape(2, 2).T @ [v.x, v.y], strict=True)),
        "ger": lambda: {"A": v.A + v.alpha * v.x[:, None] * v.y},
        "gerc": lambda: {"A": v.A + v.alpha * v.x[:, None] * v.y.conj()},
        "gemm": lambda: {"C": v.alpha * op(a, p.transa) @ op(v.B, p.transb) + v.beta * v.C},
        "geam": lambda: {"C": v.alpha * op(v.A, p.transa) + v.beta * op(v.B, p.transb)},
        "dgmm": lambda: {"C": np.diag(v.x) @ v.A if p.side == "L" else v.A @ np.diag(v.x)},
        "trttp": lambda: {"AP": v.A.T[stored_places("tr", p, p.n)[0].T]},
        "colwise_mul": lambda: {"result": (v.vec[:, None] * v.mat.T).T},
        "complex_mat_dot": lambda: {"result": v.matx * v.maty},
    }[name.removesuffix("3m")]()


class Problem:
    """One call: `memory` has each operand's flat array, `expected` what it should become."""

    # The error allowed, in roundings of the largest entry.
    roundings = 8

    def __init__(self, routine, rng, row=None, largest=7):
        self.routine, self.rng, operation = routine, rng, routine.operation
        self.row = row = row or routine.rows[rng.integers(len(routine.rows))]
        self.values = {"batch_count": 3 if routine.batching else 1}
        for name in routine.parameters:
            self.values.setdefault(name, self._setting(name, largest))
        p = types.SimpleNamespace(**self.values)
        shapes = operation.shapes(p)
        names = [x for x in operation.parameters if kind_of(x) == "operand"]
        self.scalars = {x: self._scalar(x) for x in names if x in operation.scalars}
        self.memory, self.offsets, places = {}, {}, {}
        for name in (x for x in names if x not in self.scalars):
            places[name] = self._allocate(name, shapes.get(name, ()))

        answers = []
        for entry in range(p.batch_count):
            given = {name: self._read(name, places[name][entry]) for name in places}
            # This first pass only prepares the matrix, which is then rounded into memory.
            p.is_fresh = True
            answer(operation.name, p, given | self.scalars)
            p.is_fresh = False
            for name, x in given.items():
                if self.memory[name].dtype.kind != "i":
                    self.memory[name][places[name][entry]] = x
            given = {name: self._read(name, places[name][entry]) for name in places}
            answers.append(answer(operation.name, p, given | self.scalars))
        self.expected = {name: x.astype(complex) for name, x in self.memory.items()}
        for entry, found in enumerate(answers):
            for name, x in found.items():
                self.expected[name][places[name][entry]] = x

    def _setting(self, name, largest):
        kind, operation = kind_of(name), self.routine.operation.name
        if kind == "flag":
            is_update = operation[:3] in ("syr", "her") and name == "trans"
            return str(
                self.rng.choice(
                    list(("NT", "NC")[operation[0] == "h"] if is_update else FLAGS[name])
                )
            )
        if name.endswith("_type"):
            return type_of(self.row, name.removesuffix("_type"))
        if name.startswith("inc"):
            is_single = operation in ("nrm2", "asum", "iamax", "iamin", "scal")
            return int(self.rng.choice([1, 2] if is_single else [1, 2, -1, -3]))
        return int(self.rng.integers(1, largest)) if kind == "integer" else None

    def _dtype(self, name):
        return type_of(self.row, "cs" if name in "cs" and "cs" in self.row else name)

    def _random(self, dtype, size):
        x = self.rng.standard_normal((2, size))
        if dtype.kind == "i":
            return (10 * x[0]).astype(dtype)
        return (x[0] + 1j * x[1] if dtype.kind == "c" else x[0]).astype(dtype)

    def _scalar(self, name):
        x = self._random(self._dtype(name), 5)
        if name == "param":
            x[0] = -1
        return x if name == "param" else x[0].real.item() if name == "c" else x[0].item()

    def _allocate(self, name, shape):
        """Returns the index of each element of each batch entry."""
        if isinstance(shape, int):
            increment = self.values.get(f"inc{name}", 1)
            index = np.arange(shape)[:: np.sign(increment)] * abs(increment)
        elif shape:
            has_ld = f"ld{name.lower()}" in self.values
            ld = self.values[f"ld{name.lower()}"] = shape[0] + has_ld * int(self.rng.integers(3))
            index = np.arange(shape[0])[:, None] + ld * np.arange(shape[1])
        else:
            index = np.array(0)
        stride = self.values[f"stride_{name.lower()}"] = int(index.max()) + 2
        offsets = OFFSET + stride * np.arange(self.values["batch_count"])
        offsets = self.rng.permutation(offsets) if self.routine.batching == "pointers" else offsets
        parts = 2 if str(self._dtype(name)) == COMPLEX_INT8 else 1
        dtype = np.dtype("int8") if parts == 2 else self._dtype(name)
        self.memory[name] = self._random(dtype, parts * (OFFSET + stride * len(offsets)))
        self.offsets[name] = parts * offsets
        return [offset + index for offset in offsets]

    def _read(self, name, index):
        if str(self._dtype(name)) == COMPLEX_INT8:
            return self.memory[name][2 * index] + 1j * self.memory[name][2 * index + 1]
        return np.array(self.memory[name][index])

    def arguments(self, parameters, buffers):
        def argument(name):
            if name not in buffers:
                return (self.values | self.scalars)[name]
            pointers = [buffers[name] + offset for offset in self.offsets[name]]
            return pointers if self.routine.batching == "pointers" else pointers[0]

        return [argument(name) for name in parameters]

    def check(self, arrays, result=None):
        for name, found in arrays.items():
            found, old, expected = np.asarray(found), self.memory[name], self.expected[name]
            assert found.dtype == old.dtype
            if name == "result" and result is not None:
                assert result.dtype == old.dtype
                found = found.copy()
                found[OFFSET] = np.asarray(result)
            is_kept = (expected == old) | np.isnan(expected)
            if name not in self.routine.operation.writes:
                assert found.tobytes() == old.tobytes(), f"{name} was written"
            assert not (is_kept & (found != old) & ~np.isnan(expected)).any(), f"{name} spilled"
            unit = 0 if old.dtype.kind == "i" else np.spacing(old.real.dtype.type(1))
            atol = self.roundings * float(unit) * np.nanmax(abs(expected))
            np.testing.assert_allclose(found.astype(complex), expected, 0, atol, err_msg=name)
