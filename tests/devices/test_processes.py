"""Two real processes, joined by `jax.distributed` on this machine."""

import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys

from numpy.testing import assert_allclose

ROOT = pathlib.Path(__file__).parents[2]


def losses_of(*options_of_each):
    command = [sys.executable, ROOT / "examples" / "tensor_parallel.py"]
    # A proxy would take the coordinator's traffic off the machine.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = str(ROOT)
    with contextlib.ExitStack() as stack:
        children = []
        for options in options_of_each:
            child = subprocess.Popen(
                [*command, *options], stdout=subprocess.PIPE, text=True, env=environment
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        outputs = [child.communicate(timeout=240)[0] for child in children]
    assert [child.returncode for child in children] == [0] * len(children)
    pattern = rf"on {len(children)} devices: loss (\S+)"
    return [[float(x) for x in re.findall(pattern, output)] for output in outputs]


def test_two_processes_train_to_the_loss_of_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    [alone] = losses_of([])
    first, second = losses_of(
        *(["--coordinator", address, "--processes", "2", "--rank", x] for x in "01")
    )
    assert first == second and alone[-1] < alone[0] / 5
    # The order of a sum differs, and later that tips some roundings to MXFP8.
    assert_allclose(first[:2], alone[:2], 1e-5)
    assert_allclose(first, alone, 1e-2)
