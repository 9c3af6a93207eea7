"""A platform that compiles each kernel for a GPU, and interprets its PTX on the CPU."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import ptx_interpreter
from gpu_compiler import H100, compile_for

from jblas.lowering.gpu.sweep_kernels import GpuPlatform


@dataclasses.dataclass
class Launch:
    binary: object
    # By the name of each input.
    bytes_read: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class InterpretedGpu(GpuPlatform):
    chip: object = H100
    launches: list = dataclasses.field(default_factory=list, compare=False)

    def launch(self, tiling, inputs):
        compiled = functools.partial(super().launch, tiling)
        executable, (binary,) = compile_for(self.chip, compiled, inputs)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), executable.out_info)
        self.launches.append(launch := Launch(binary))
        taken = {view.over: name for name, view in tiling.sweep.writes.items() if view.over}

        def interpret(inputs):
            inputs = jax.tree.map(np.array, inputs)
            kept, overwritten = (
                {name: x for name, x in inputs.items() if (name in taken) == is_taken}
                for is_taken in (False, True)
            )
            fresh = {name: x for name, x in types.items() if name not in taken.values()}
            fresh = jax.tree.map(_uninitialized, fresh)
            leaves = jax.tree.leaves_with_path((kept, overwritten, fresh))
            paths, arrays = zip(*(leaves[i] for i in _parameters(launch.binary)), strict=True)
            read = ptx_interpreter.interpret(launch.binary.ptx, tiling.blocks, arrays)
            launch.bytes_read = {path[1].key: x for path, x in zip(paths, read, strict=True)}
            results = fresh | {taken[name]: x for name, x in overwritten.items()}
            return jax.tree.map(lambda x, like: x.reshape(like.shape), results, types)

        return jax.pure_callback(interpret, types, inputs)


def _parameters(binary):
    """Which of the call's buffers the host passes as each parameter of the kernel."""
    host = binary.host_code
    slots = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    return [int(slots.get(loads[x], 0)) for x in re.findall(r"%\w+", host.split(" args(")[1])]


def _uninitialized(like):
    return np.full(
        like.shape, np.nan if jnp.issubdtype(like.dtype, jnp.floating) else 0x5A, like.dtype
    )
