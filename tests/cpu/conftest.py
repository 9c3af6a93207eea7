"""The processors whose code this one can run."""

import dataclasses

import pytest

from jblas.lowering.cpu import machine

HOST = machine.host()


def without(*words):
    features = tuple(f for f in HOST.features if not any(word in f for word in words))
    return dataclasses.replace(HOST, features=features)


# Without AVX2, the generators take the portable path that Arm uses.
MACHINES = {
    "host": HOST,
    "no AVX-512": without("512", "avx10"),
    "portable": without("512", "avx10", "avx2"),
    "no byte dots": without("vnni", "vbmi", "avx10"),
    "only AVX2": without("512", "avx10", "vnni"),
}


@pytest.fixture(params=["host", "no AVX-512", "portable"])
def each_machine(request, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: MACHINES[request.param])
