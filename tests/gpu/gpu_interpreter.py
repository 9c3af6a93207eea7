"""Runs the matmul kernels in the Mosaic GPU interpreter, with race detection.

The interpreter lacks inline PTX, `mma`, `cp.async` and block-scaled `tcgen05`. Each gets a twin
here, written from the instruction's definition.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import B200, H100
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.batches import fold_batch
from jblas.lowering.gpu import block_scaled, decode, mma
from jblas.lowering.gpu.matmul_kernels import MATMUL_KERNELS, STYLES, run
from jblas.lowering.kernel import Target
from jblas.primitives.dtypes import BF16, F32
from jblas.primitives.mx.formats import FORMATS, decode_elements


def fp4_times(data, factors):
    codes = data.astype(jnp.int32)
    scales = factors.astype(F32) * 2.0**-decode.FP4_SHORTFALL
    halves = [decode_elements(codes >> bit, FORMATS["mxfp4"]) * scales for bit in (0, 4)]
    return jnp.concatenate(halves, axis=1).astype(BF16)


def any_byte_outside(buffer, least, greatest):
    return ((buffer[...] < least) | (buffer[...] > greatest)).any()


def _mma(total, left, right):
    return total + jnp.dot(left, right, preferred_element_type=total.dtype, precision="highest")


def _cp_async(source, buffer, *, oob_mode):
    buffer[...] = source[...]


def _block_scaled_product(accumulator, left, right, _, adds):
    def values(elements, units):
        # PTX's layout of scale factors: [unit, line % 32, line // 32, block in the unit].
        scales = units[...].astype(F32).reshape(-1, 32, 4, 4).transpose(2, 1, 0, 3).reshape(128, -1)
        return elements[...].astype(F32) * scales.repeat(elements.shape[1] // scales.shape[1], 1)

    product = jnp.dot(values(*left), values(*right).T, precision="highest")
    earlier = lax.cond(
        adds, lambda: plgpu.async_load_tmem(accumulator), lambda: jnp.zeros_like(product)
    )
    plgpu.wait_load_tmem()
    plgpu.async_store_tmem(accumulator, earlier + product)
    plgpu.commit_tmem()
    plgpu.commit_smem()


@contextlib.contextmanager
def interpreting(chip):
    # The launch and each waiting warpgroup may block a thread of XLA's pool, which has at least one
    # for each device. With fewer than four, a sound kernel can hang.
    assert jax.device_count() >= 4
    with pytest.MonkeyPatch.context() as patch, chip.as_default_device():
        patch.setattr(decode, "fp4_times", fp4_times)
        patch.setattr(decode, "any_byte_outside", any_byte_outside)
        patch.setattr(mma, "as_left_factor", lambda x: x)
        patch.setattr(mma, "hold_back_loads", lambda: None)
        patch.setattr(plgpu, "mma", _mma)
        patch.setattr(block_scaled, "multiply", _block_scaled_product)
        if chip.capability < (9, 0):
            patch.setattr(plgpu, "copy_gmem_to_smem", _cp_async)
            patch.setattr(plgpu, "wait_gmem_to_smem", lambda _: None)
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            yield


def interpret(call, chip=H100, style=STYLES["hopper"], multiprocessors=2):
    with interpreting(dataclasses.replace(chip, multiprocessors=multiprocessors)):
        return jax.device_get(jax.jit(lambda call: run(style, call))(call))


def interpreted_error(case, chip):
    """Runs a case of `jblas.check` on the first kernel that takes each of its calls."""
    kernels = []

    def evaluate(jaxpr, *arguments):
        values = dict(zip(jaxpr.jaxpr.invars, arguments, strict=True))
        values |= dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))

        def value(x):
            return x.val if isinstance(x, Literal) else values[x]

        for equation in jaxpr.eqns:
            inputs, parameters = [value(x) for x in equation.invars], equation.params
            if equation.primitive.name == "jit":
                results = evaluate(parameters["jaxpr"], *inputs)
            elif "form" in parameters:
                call = fold_batch(parameters["form"].fill([jnp.asarray(x) for x in inputs]))
                target, family = Target("cuda"), MATMUL_KERNELS[call.family]
                kernels.append(next(k for k in family if not k.declines(call, target)))
                results = [kernels[-1].run(call, target).reshape(equation.outvars[0].aval.shape)]
            else:
                results = jax.tree.leaves(equation.primitive.bind(*inputs, **parameters))
            values |= dict(zip(equation.outvars, results, strict=True))
        return [value(x) for x in jaxpr.jaxpr.outvars]

    # The interpreter fails inside a lowering, so the kernels take the primitives' place before it.
    inputs = case.inputs()
    compute = functools.partial(evaluate, jax.make_jaxpr(case.compute)(inputs))
    with interpreting(dataclasses.replace(chip, multiprocessors=2)):
        [result] = jax.device_get(jax.jit(compute)(*jax.tree.leaves(inputs)))
    assert kernels
    assert chip != B200 or all(kernel.name.startswith("blackwell") for kernel in kernels)
    return case.error(result, inputs) if isinstance(case, RoutineProblem) else case.error(result)
