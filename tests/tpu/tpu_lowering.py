"""Lowers a function for a TPU that is not at hand, and reads its kernels back."""

import base64
import dataclasses
import json
import math
import re

import jax
from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jaxlib.mlir import ir
from tpu_problems import CHIPS

_VMEM_BUFFER = re.compile(r"memref<([\dx]+)x[a-z]+(\d+)\w*, #tpu.memory_space<vmem>>")


@dataclasses.dataclass(frozen=True)
class LoweredKernel:
    operand_shapes: list[tuple[int, ...]]
    # Every block twice, as the pipeline holds it, and the scratch once.
    buffer_bytes: int
    vmem_limit: int
    mosaic: str


def mesh_of(chip, **axes):
    device = jax.sharding.AbstractDevice(*CHIPS[chip], "tpu")
    types = (jax.sharding.AxisType.Auto,) * len(axes)
    sizes, names = tuple(axes.values()), tuple(axes)
    return jax.sharding.AbstractMesh(sizes, names, types, abstract_device=device)


def lower(fn, *args, mesh):
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))


def kernels_in(lowered):
    kernels = []

    def visit(op):
        is_call = op.name == "stablehlo.custom_call"
        if is_call and op.attributes["call_target_name"].value == "tpu_custom_call":
            kernels.append(_read_kernel(op))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return kernels


def _read_kernel(op):
    config = json.loads(op.attributes["backend_config"].value)
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
        arguments = module.body.operations[0].regions[0].blocks[0].arguments
        buffers = [str(x.type) for x in arguments if str(x.type).startswith("memref")]
        mosaic = str(module)
    blocks = len(op.operands) + len(op.results)
    sizes = [_vmem_bytes(buffer) for buffer in buffers]
    return LoweredKernel(
        operand_shapes=[tuple(x.type.shape) for x in op.operands],
        buffer_bytes=2 * sum(sizes[:blocks]) + sum(sizes[blocks:]),
        vmem_limit=int(config["scoped_memory_configs"][0]["size"]),
        mosaic=mosaic,
    )


def _vmem_bytes(buffer):
    if "vmem" not in buffer:
        return 0
    shape, bits = _VMEM_BUFFER.fullmatch(buffer).groups()
    return math.prod(map(int, shape.split("x"))) * int(bits) // 8
