"""The benchmark's rows for two explicitly sharded devices."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jblas
from jblas.bench.row import Row
from jblas.bench.timing import Contender, Workload
from jblas.bench.workloads import JAX, SCALED_DOT, mx_weight, random

# The targets on one device, less 20%.
_SHARE = 0.8
_MX_TARGETS: dict[tuple[str, int], dict[str, float]] = {
    ("mxfp4", 1): {SCALED_DOT: 30},
    ("mxfp4", 16): {SCALED_DOT: 7},
    ("mxfp8_e4m3", 1): {SCALED_DOT: 20},
    ("mxfp8_e4m3", 16): {SCALED_DOT: 6},
    ("mxfp4", 512): {JAX: 1.25},
}


def sharded_rows() -> list[Row]:
    rows = [
        Row(
            f"2 devices, {format} split by {axis}, m={m}",
            partial(_mx_layer, format, m, axis),
            {peer: _SHARE * ratio for peer, ratio in targets.items()},
        )
        for (format, m), targets in _MX_TARGETS.items()
        for axis in "nk"
    ]
    return rows + [
        Row(f"2 devices, syrk split by {axis}", partial(_syrk, axis), {JAX: _SHARE * 2})
        for axis in ("batch", "n", "k")
    ]


def _mesh() -> jax.sharding.Mesh:
    return jax.make_mesh((2,), ("x",))


def _mx_layer(format: str, m: int, axis: str) -> Workload:
    """`lax.scaled_dot` has no rule for explicit sharding, so the peers are given `shard_map`."""
    whole, mesh = mx_weight(m, 4096, 4096, format, "float32"), _mesh()
    rows, weight = (P(), P("x")) if axis == "n" else (P(None, "x"), P(None, "x"))

    def split(contender: Contender, is_mapped: bool = True) -> Contender:
        [arguments] = contender.arguments
        specs = [rows if x.shape[0] == m else weight for x in arguments]
        placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))

        def local(*shards: Any) -> Any:
            part = contender.fn(*shards)
            return part if axis == "n" else jax.lax.psum(part, "x")

        out = P(None, "x") if axis == "n" else P()
        mapped = jax.shard_map(
            local, mesh=mesh, in_specs=tuple(specs), out_specs=out, check_vma=False
        )
        return Contender(mapped if is_mapped else contender.fn, [placed])

    peers = {name: [*map(split, spellings)] for name, spellings in whole.peers.items()}
    return dataclasses.replace(whole, jblas=split(whole.jblas, is_mapped=False), peers=peers)


def _syrk(axis: str) -> Workload:
    a = random(*((2, 1600, 1600) if axis == "batch" else (2048, 2048)))
    spec, out = (P(None, "x"), P()) if axis == "k" else (P("x"), P("x"))
    arguments = [(jax.device_put(a, NamedSharding(_mesh(), spec)),)]
    plain = partial(jnp.einsum, "...ik,...jk->...ij", out_sharding=NamedSharding(_mesh(), out))

    def exact() -> np.ndarray:
        values = np.asarray(a, np.float64)
        return values @ values.mT

    peers = {JAX: [Contender(lambda a: plain(a, a), arguments)]}
    return Workload(Contender(jblas.syrk, arguments), peers, 1e-5, exact)
