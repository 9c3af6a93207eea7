"""The command line."""

import argparse
import contextlib
import pathlib
import re
import sys

from jblas.bench.command import bench, demonstrate
from jblas.check.command import check
from jblas.console import console
from jblas.device import present_device
from jblas.isolation import Failure, Worker
from jblas.tune.command import tune

_LONGEST_TIMEOUT = 86400


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected over 0 and up to {_LONGEST_TIMEOUT}, got {text}")


def _output_file(text: str) -> pathlib.Path:
    path = pathlib.Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jblas",
        description="With no command, checks and times a fused gemm, an MX product and a gradient.",
    )
    commands = parser.add_subparsers(dest="command")
    verify = commands.add_parser("check", help="verify every kernel that this device can run")
    measure = commands.add_parser("bench", help="time jblas beside its peers")
    choose = commands.add_parser(
        "tune", help="make the fastest right kernels this device's default"
    )
    for command, seconds in ((verify, 60), (measure, 120), (choose, 60)):
        command.add_argument(
            "--filter", type=_pattern, default="", metavar="RE", help="run only what matches"
        )
        command.add_argument(
            "--timeout",
            type=_seconds,
            default=seconds,
            metavar="SECONDS",
            help="when one item counts as hung (default: %(default)s)",
        )
    measure.add_argument("--json", type=_output_file, metavar="FILE", help="also save the figures")
    measure.add_argument(
        "--chart", type=_output_file, metavar="FILE", help="also draw the headline rows, as SVG"
    )
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    # Only children touch the device, so this process survives whatever a kernel does to it.
    worker = Worker()
    device = worker.run(present_device, 120)
    worker.close()
    if isinstance(device, Failure):
        raise SystemExit(f"JAX cannot start its device: {device.reason}")
    console().print(f"jblas on {device.description}", style="bold")
    if arguments.command == "check":
        passed = check(device, arguments.filter, arguments.timeout)
    elif arguments.command == "tune":
        passed = tune(device, arguments.filter, arguments.timeout)
    elif arguments.command == "bench":
        passed = bench(device, arguments.filter, arguments.timeout, arguments.json, arguments.chart)
    else:
        passed = demonstrate(device)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
