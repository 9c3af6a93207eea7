"""Poses the CPU as an accelerator whose gemm kernels have known faults.

As a script it runs `check` or `tune` on the kernels that $PLANTED names.
Child processes import their parent's script, so they see the same kernels.
"""

import ctypes
import itertools
import os
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np

import jblas
from jblas.lowering import choice
from jblas.lowering.kernel import Kernel
from jblas.primitives.gemm import Gemm

_plain, _runs = Gemm.reference, itertools.count()


def _then(action, result):
    """Passes a result through the host when the program runs."""
    return jax.pure_callback(lambda x: action(np.asarray(x)), jax.typeof(result), result)


def _waiting(seconds, call):
    return _then(lambda x: time.sleep(seconds) or x, _plain(call))


def _last_entry_wrong(is_wrong):
    return lambda call: _plain(call).at[-1, -1].add(float(is_wrong(call.sizes["n"])))


_FAULTS = {
    "wrong_when_ragged": _last_entry_wrong(lambda n: n % 64 != 0),
    "wrong_when_large": _last_entry_wrong(lambda n: n >= 128),
    "unrepeatable": lambda call: _then(lambda x: x * (1 + next(_runs) % 2 * 2e-7), _plain(call)),
    "slow": lambda call: _waiting(0.2, call),
    "uncompilable": lambda call: jax.ffi.ffi_call("missing", jax.typeof(_plain(call)))(call.a),
    "crashing": lambda call: _then(lambda _: ctypes.string_at(0), _plain(call)),
    "hanging": lambda call: _waiting(1000, call),
    "unchecked": _plain,
    "good": lambda call: _waiting(0.01, call),
    "best": _plain,
}


def _kernel(name):
    def declines(call, _):
        return "it is small" if name == "unchecked" and call.sizes["n"] < 128 else None

    return Kernel(name, "pallas", lambda call, _: _FAULTS[name](call), declines)


def plant(names, set_item):
    """Replaces the CPU's kernels. `set_item` may be one that undoes it later."""
    module = types.SimpleNamespace(KERNELS={"gemm": [_kernel(name) for name in names]})
    module_name = "_".join(["planted", *names])
    set_item(sys.modules, module_name, module)
    set_item(vars(choice), "_KERNEL_MODULES", {("cpu", "pallas"): module_name})


if __name__ in ("__main__", "__mp_main__"):
    plant(os.environ["PLANTED"].split(), dict.__setitem__)
    # So slow that the order of the times is certain on a busy machine.
    Gemm.reference = lambda call: _waiting(0.05, call)

if __name__ == "__main__":
    from jblas.check.command import check
    from jblas.check.problem import Problem
    from jblas.device import present_device
    from jblas.tune.command import tune
    from jblas.tune.trials import Random, trial

    command, pattern, seconds = sys.argv[1:]
    cases = [Problem(5, 70, 33)]
    trials = [trial("gemm", *[Random("float32", (128, 128))] * 2)]
    if command == "check":
        sys.exit(not check(present_device(), pattern, float(seconds), cases))
    passed = tune(present_device(), pattern, float(seconds), trials, cases)
    print(jblas.explain(jblas.gemm, *[jnp.ones((192, 192))] * 2))
    sys.exit(not passed)
