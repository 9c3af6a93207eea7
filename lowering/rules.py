"""The lowering rule of every primitive: over a mesh if there is one, and then to a kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jblas.lowering.batches import fold_batch
from jblas.lowering.choice import choose, default_target, record
from jblas.lowering.kernel import Target
from jblas.lowering.sharding.per_device import on_each_device
from jblas.primitives.gemm import StackedGemm
from jblas.primitives.routine import PRIMITIVES, Call, Form, lower_with, partitioned_by_xla
from jblas.primitives.settings import within
from jblas.primitives.signature import mesh_of


def register_lowerings() -> None:
    """Replaces the reference lowering of each primitive with one that chooses."""
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        for primitive in PRIMITIVES.values():
            mlir.register_lowering(primitive, functools.partial(_lower, platform), platform)


def _lower(platform: str, ctx: Any, *values: Any, form: Form) -> Any:
    def run(call: Call) -> Array:
        if call.family is None or any(size == 0 for size in call.sizes.values()):
            reason = (
                "the work is empty" if call.family else "XLA fuses such work with its neighbours"
            )
            record(call, platform, None, {"kernels": reason})
            return call.reference()
        obstacle, target = _obstacle(ctx, call.backend), _target(ctx, platform)
        folded = call if obstacle else fold_batch(call)
        kernel, declined = choose(folded, target, obstacle)
        record(call, platform, kernel, declined)
        if kernel is None:
            return call.reference()
        # A kernel may bind other calls, which choose their own kernels.
        limits = call.limits._replace(kernel=None)
        with within(limits):
            result = kernel.run(folded.replace(limits=limits), target)
        return result if call.multiple_results else jnp.reshape(result, call.shape)

    def run_on_mesh(call: Call, wanted: NamedSharding) -> Any:
        if call.family and _can_split(ctx):
            return on_each_device(call, wanted)
        if isinstance(call, StackedGemm) and _obstacle(ctx, call.backend) is None:
            return partitioned_by_xla(lambda call: call.as_gemm().bind(), call, wanted)
        return partitioned_by_xla(run, call, wanted)

    return lower_with(run_on_mesh, ctx, *values, form=form)


def _has_static_shapes(ctx: Any) -> bool:
    return all(isinstance(size, int) for aval in ctx.avals_in for size in aval.shape)


def _can_split(ctx: Any) -> bool:
    """Whether the types tell what each of several devices holds."""
    avals = [*ctx.avals_out, *ctx.avals_in]
    mesh, specs = mesh_of(avals), [aval.sharding.spec for aval in avals]
    return (
        bool(mesh.explicit_axes)
        and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
        and not any(spec.unreduced or spec.reduced for spec in specs)
        and _has_static_shapes(ctx)
        and all(aval.size for aval in ctx.avals_in)
    )


def _obstacle(ctx: Any, backend: str) -> str | None:
    """Returns why no kernel applies to this lowering, whatever the routine."""
    if not _has_static_shapes(ctx):
        return "kernels need static shapes"
    if backend == "auto" and ctx.module_context.lowering_parameters.for_export:
        return "an exported program must run without jblas"
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        devices = 1
        for axis, size in context.mesh.shape.items():
            devices *= 1 if axis in context.manual_axes else size
    else:
        devices = context.num_devices
    if devices > 1:
        return "on several devices, kernels need explicit sharding or shard_map"
    return None


def _target(ctx: Any, platform: str) -> Target:
    device = (
        mesh_of(ctx.avals_in).abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    )
    if device is None and default_target().platform == platform:
        return default_target()
    return Target(platform, device and device.device_kind)
