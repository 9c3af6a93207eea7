"""`Handle.matmul` on PyTorch tensors."""

import pytest

import jblas
from jblas.handle import tensors

torch = pytest.importorskip("torch")


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        dtype
    )


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.float16, torch.bfloat16]
)
def test_the_result_lands_in_the_tensor(h, dtype):
    a, b, whole = (
        integers(5, 7, dtype=dtype),
        integers(12, 7, dtype=dtype),
        torch.ones(5, 8, dtype=dtype),
    )
    h.matmul(a, b[::2], whole[:, 1:7], transb=True)
    assert torch.equal(whole[:, 1:7], a @ b[::2].T) and (whole[:, ::7] == 1).all()
    h.matmul(a.T, a.T, whole[:, :5].T, transa=True)
    assert torch.equal(whole[:, :5], a @ a.T)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.int8, torch.int32), (torch.float8_e4m3fn, torch.float16)]
)
def test_narrow_inputs(h, dtype, out_dtype):
    a, b, out = integers(3, 4), integers(4, 2), torch.zeros(3, 2, dtype=out_dtype)
    h.matmul(a.to(dtype), b.to(dtype), out)
    assert torch.equal(out.float(), a @ b)


def test_with_numpy_and_with_nothing_to_sum(h):
    out = torch.ones(3, 2)
    h.matmul(integers(3, 0), integers(0, 2).numpy(), out)
    assert not out.any()


def test_the_path_of_tensors_that_are_not_on_the_host(h, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr(tensors, "_CPU_DEVICES", ())
    a, b, out = (integers(*shape, dtype=torch.float64) for shape in ((3, 4), (2, 4), (3, 2)))
    h.matmul(a, b.T, out)
    assert torch.equal(out, a @ b.T)


@pytest.mark.parametrize(
    "a",
    [
        integers(2, 2).requires_grad_(),
        integers(2, 2, dtype=torch.complex64).conj(),
        integers(2, 2, dtype=torch.complex64).conj().imag,
        integers(2, 2, dtype=torch.bool),
    ],
)
def test_tensors_whose_memory_is_not_their_value(h, a):
    with pytest.raises(jblas.BlasError, match="matmul: a "):
        h.matmul(a, integers(2, 2), integers(2, 2))
