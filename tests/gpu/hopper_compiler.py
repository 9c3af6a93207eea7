"""Compiles a JAX function for an H100 on a machine with no GPU, and reads the machine code."""

import dataclasses
import pathlib
import re
import tempfile

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SHARED_MEMORY_LIMIT = 232448

_H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {SHARED_MEMORY_LIMIT}
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
  device_memory_size: 80000000000
}}
"""


@dataclasses.dataclass(frozen=True)
class Binary:
    """One compiled Mosaic GPU kernel."""

    ptx: str
    sass: str
    ptxas_log: str
    resources: str

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.ptxas_log)[1])

    @property
    def spilled_bytes(self):
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.ptxas_log)))

    @property
    def shared_bytes(self):
        return int(re.search(r"smem_scratch_bytes=(\d+)", self.resources)[1])

    @property
    def warnings(self):
        return re.findall(r"^.*(?:\(C\d+\)|warning).*$", self.ptxas_log, re.MULTILINE)

    @property
    def instructions(self):
        return _instructions(self.sass)

    @property
    def main_loop(self):
        """The smallest loop around the last product. Its first turn may be peeled."""
        last = self.sass.rindex("GMMA")
        loops = [
            self.sass[start : branch.end()]
            for branch in re.finditer(r"BRA .*`\((\S+)\)", self.sass)
            if (start := self.sass.index(f"\n{branch[1]}:")) < last < branch.start()
        ]
        return _instructions(min(loops, key=len))


def _instructions(sass):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z].*?) *$", sass, re.MULTILINE)


def h100_devices(count=1):
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=_H100, topology=f"1x1x{count}"
    )
    return topology.devices


def compile_for_h100(fn, *args, sharding=None):
    """Returns the executable and the Mosaic GPU kernels in it.

    A process compiles a kernel only once, so it is not among those of a second call.
    """
    sharding = sharding or NamedSharding(Mesh(h100_devices(), "device"), PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as name:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOSAIC_GPU_DUMP_TO", name)
            executable = jax.jit(fn).lower(*args).compile()
        files = sorted(pathlib.Path(name).iterdir())
        kinds = [
            [file.read_text() for file in files if file.name.endswith(suffix)]
            for suffix in (".ptx", ".sass_ctrl", ".ptxas", ".resources.txt")
        ]
    return executable, [Binary(*texts) for texts in zip(*kinds, strict=True)]
