"""Eight threads start a new process together, with and without working CPU kernels."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from sturdy.differential import FAMILIES, judge

import jblas
from jblas.lowering.choice import record_choices

THREADS = 8


def _lose_llvmlite():
    sys.modules["llvmlite"] = None


def _break_llvmlite():
    class Finder:
        def find_spec(self, name, *_):
            if name == "llvmlite":
                raise OSError("Could not find/load shared object file")

    sys.meta_path.insert(0, Finder())


def _change_llvmlite():
    import llvmlite.binding

    del llvmlite.binding.create_pass_builder


def _refuse_ffi_targets():
    jax.ffi.register_ffi_target = lambda *_, **__: None


def _miscompile():
    from llvmlite import ir

    # Only the self-test's own arithmetic narrows an integer.
    ir.IRBuilder.trunc = lambda _, value, to: to(0)


def run_together(seeds, sabotage=None):
    """Returns the failures, the warnings and the kernels used. Two threads run each program."""
    if sabotage:
        sabotage()
    start = threading.Barrier(THREADS)

    def work(thread):
        a = np.ones((256, 256), np.float32)
        start.wait()
        with record_choices() as choices:
            assert (np.asarray(jblas.gemm(a, a, alpha=thread)) == 256 * thread).all()
            mine = seeds[thread // 2 :: THREADS // 2]
            failures = [x for seed in mine for x in judge(seed, 3, "auto")[2]]
        return failures, {choice.kernel for choice in choices}

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(THREADS) as pool:
        warnings.simplefilter("always", UserWarning)
        failures, kernels = zip(*pool.map(work, range(THREADS)), strict=True)
    messages = [str(x.message) for x in caught if x.category is UserWarning]
    return [x for found in failures for x in found], messages, set().union(*kernels)


def _thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize("seeds", [range(4), _thorough(range(4, 4 + len(FAMILIES)))], ids=str)
def test_first_calls_at_once(in_new_child, seeds):
    failures, messages, kernels = in_new_child(run_together, seeds)
    assert not failures and not messages and kernels > {"xla"}


@pytest.mark.parametrize(
    ("sabotage", "seeds", "cause"),
    [
        (_lose_llvmlite, range(4), "llvmlite"),
        _thorough(_break_llvmlite, range(len(FAMILIES)), "shared object"),
        _thorough(_change_llvmlite, (), "self-test of the CPU kernels failed"),
        _thorough(_refuse_ffi_targets, (), "self-test of the CPU kernels failed"),
        _thorough(_miscompile, (), "gave a wrong result"),
    ],
)
def test_without_kernels_all_is_right_after_one_warning(in_new_child, sabotage, seeds, cause):
    failures, [message], kernels = in_new_child(run_together, seeds, sabotage)
    assert not failures and cause in message and kernels == {"xla"}
