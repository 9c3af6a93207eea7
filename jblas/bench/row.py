"""What the benchmark needs to know of a row."""

import dataclasses
from collections.abc import Callable, Mapping

from jblas.bench.timing import Workload


@dataclasses.dataclass(frozen=True)
class Row:
    """`targets` has, for some peers, how many times faster than it jblas aims to be."""

    name: str
    make: Callable[[], Workload]
    targets: Mapping[str, float] = dataclasses.field(default_factory=dict)
    x64: bool = False
