"""Counts the instructions of Hopper's main loops. `pytest -rP` shows the figures."""

import re

import pytest
from gpu_compiler import H100, PRODUCT, compile_for, require_compiler
from gpu_configurations import BF16, F32, MX4, MX8, Configuration, few

import jblas
from jblas.check.problem import Problem

require_compiler()


def compiled(problem):
    """Returns the program, its main loop and its tiles."""
    configuration = Configuration(H100, "hopper_gemm", problem)
    with jblas.use_backend("pallas"):
        inputs = configuration.abstract_inputs()
        program, [binary] = compile_for(H100, configuration.compute, inputs)
    [loop] = binary.loops_around(PRODUCT)
    # Only the copy engine reads the operands.
    assert "UTMALDG" in binary.sass
    assert not any(line.startswith("LDG") for line in binary.instructions)
    return program, loop, configuration.inspect(lambda launch: launch.plan.tiles)


def usual_path(loop):
    """Leaves out the branch for unusual scales: the one that multiplies sums by a factor."""
    branches = [index for index, line in enumerate(loop) if line.startswith("BRA")]
    blocks = [loop[i + 1 : j + 1] for i, j in zip([-1, *branches], branches, strict=False)]
    usual = [block for block in blocks if not any(line.startswith("FFMA") for line in block)]
    assert len(usual) == len(blocks) - 1
    return [line for block in usual for line in block]


@pytest.mark.parametrize(
    ("name", "trans", "budget"),
    [(MX4, "NT", 3.6), (MX4, "NN", 4.5), (MX8, "NT", 5), (MX8, "NN", 6)],
)
def test_few_rows_of_an_mx_weight_are_one_launch_with_few_instructions(name, trans, budget):
    program, loop, tiles = compiled(Problem(*few(16), BF16, name, trans))
    assert "conditional" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 2**20
    for_each_weight = len(usual_path(loop)) / (tiles.lines * tiles.depth / 128)
    print(f"{for_each_weight:.1f} instructions for each weight")
    assert for_each_weight <= budget


@pytest.mark.parametrize("kind", [BF16, F32, MX4, MX8])
@pytest.mark.thorough
def test_a_large_product_is_bound_by_the_tensor_cores(kind):
    _, loop, tiles = compiled(Problem(8192, 8192, 8192, kind, kind, "NT"))
    # A multiprocessor does 4096 flops a clock, while each warp can issue one instruction.
    clocks = (
        sum(bool(re.match(PRODUCT, line)) for line in loop) * 2 * 64 * tiles.columns * 16 // 4096
    )
    print(f"{len(loop)} instructions in {clocks} clocks of the tensor cores")
    assert len(loop) <= 0.4 * clocks
