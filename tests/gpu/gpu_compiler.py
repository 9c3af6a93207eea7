"""Compiles a JAX function for an NVIDIA GPU on a machine with none, and reads the machine code."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import itertools
import pathlib
import re
import tempfile
import types

import jax
import jax.extend.backend
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jblas.lowering.gpu.support import OLDEST_JAX

PRODUCT = r"\b(?:[HIQ]GMMA|[HID]MMA|UTC[HIQO]MMA)\b"
_SERIALS = itertools.count()


def require_jax(version=OLDEST_JAX):
    if jax.__version_info__ < version:
        pytest.skip(f"needs JAX {version}", allow_module_level=True)
    pytest.importorskip("absl")


def require_compiler():
    require_jax()
    try:
        for wheel in ("jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm"):
            importlib.metadata.version(wheel)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the gpu-compile extra", allow_module_level=True)


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int

    def __str__(self):
        return self.name

    @contextlib.contextmanager
    def as_default_device(self):
        """Mosaic GPU, and jblas after it, build a kernel for the default device."""
        device = types.SimpleNamespace(
            compute_capability="{}.{}".format(*self.capability),
            device_kind=f"NVIDIA {self.name}",
            core_count=self.multiprocessors,
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax.extend.backend, "get_default_device", lambda: device)
            yield

    def devices(self, count=1):
        major, minor = self.capability
        extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
        description = f"""
            platform_name: "CUDA"
            device_description_str: "NVIDIA {self.name}"
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
              core_count: {self.multiprocessors}
              fpus_per_core: 128
              clock_rate_ghz: 1.98
              threads_per_warp: 32
              threads_per_block_limit: 1024
              threads_per_core_limit: 2048
              registers_per_block_limit: 65536
              registers_per_core_limit: 65536
              shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_bytes}
              shared_memory_per_core: {self.shared_bytes + 1024}
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
              l2_cache_size: 52428800
              memory_bandwidth: 3352320000000
              device_memory_size: 80000000000
            }}"""
        return topologies.get_topology_desc(
            "", "cuda", target_config=description, topology=f"1x1x{count}"
        ).devices


A100 = Chip("A100", (8, 0), 108, 166912)
RTX_4090 = Chip("RTX 4090", (8, 9), 128, 101376)
H100 = Chip("H100", (9, 0), 132, 232448)
B200 = Chip("B200", (10, 0), 148, 232448)
RTX_5090 = Chip("RTX 5090", (12, 0), 170, 101376)


@dataclasses.dataclass(frozen=True)
class Binary:
    """One compiled Mosaic GPU kernel."""

    ptx: str
    sass: str
    ptxas_log: str
    passes: str

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.ptxas_log)[1])

    @property
    def spilled_bytes(self):
        return max(map(int, re.findall(r"(\d+) bytes spill stores", self.ptxas_log)))

    @property
    def host_code(self):
        """The MLIR of the launch function, up to the end of the launch itself."""
        end = self.passes.index("\n", self.passes.rindex("gpu.launch_func"))
        return self.passes[self.passes.rindex("func.func", 0, end) : end]

    @property
    def shared_bytes(self):
        name = re.search(r"dynamic_shared_memory_size (%\w+)", self.host_code)[1]
        return int(re.search(rf"{name} = llvm.mlir.constant\((\d+)", self.host_code)[1])

    @property
    def warnings(self):
        return re.findall(r"^.*(?:\(C\d+\)|warning).*$", self.ptxas_log, re.MULTILINE)

    @property
    def instructions(self):
        return _instructions(self.sass)

    def loops_around(self, opcode):
        """The innermost loops with an instruction that matches, in order."""
        loops = [
            (self.sass.index(f"\n{branch[1]}:"), branch.end())
            for branch in re.finditer(r"BRA(?:\.U)? .*`\((\S+)\)", self.sass)
        ]
        # A wait that fails jumps to the end of the kernel, and from there back.
        end = self.sass.rindex("EXIT")
        loops = [loop for loop in loops if loop[1] < end]
        smallest = {
            min(around, key=lambda loop: loop[1] - loop[0])
            for match in re.finditer(opcode, self.sass)
            if (around := [loop for loop in loops if loop[0] < match.start() < loop[1]])
        }
        # A peeled first turn lies in the loop over tiles.
        inner = [(a, b) for a, b in smallest if not any(a < c < d < b for c, d in smallest)]
        return [_instructions(self.sass[start:stop]) for start, stop in sorted(inner)]


def _instructions(sass):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z].*?) *$", sass, re.MULTILINE)


def compile_for(chip, fn, *args, sharding=None, donated=()):
    """Returns the executable and the distinct Mosaic GPU kernels in it."""
    # Imported late, since it fails on a JAX that is too old.
    from jax.experimental.mosaic.gpu import core

    # A process compiles and dumps a kernel only once, unless its hash differs.
    salt = b"%d" % next(_SERIALS)
    salted = types.SimpleNamespace(sha256=lambda module: hashlib.sha256(module + salt))
    sharding = sharding or NamedSharding(Mesh(chip.devices(), "device"), PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as name, chip.as_default_device():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(core, "hashlib", salted)
            patch.setenv("MOSAIC_GPU_DUMP_TO", name)
            executable = jax.jit(fn, donate_argnums=donated).lower(*args).compile()
        suffixes = (".ptx", ".sass_ctrl", ".ptxas", ".mlir-passes.log")
        binaries = [
            Binary(*(ptx.with_suffix(suffix).read_text() for suffix in suffixes))
            for ptx in sorted(pathlib.Path(name).glob("*.ptx"))
        ]
    assert binaries
    # A process keeps to the first architecture that it compiles for, and may not say so.
    assert all("'sm_{}{}".format(*chip.capability) in binary.ptxas_log for binary in binaries)
    return executable, binaries
