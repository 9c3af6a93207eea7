"""The processor that code is generated for, and the compiler."""

import dataclasses
import functools
import os

import llvmlite.binding as llvm
from llvmlite import ir


@dataclasses.dataclass(frozen=True)
class Machine:
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: tuple[str, ...]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx2(self) -> bool:
        return set(self.features) >= {"avx2", "fma", "f16c"}

    @property
    def has_avx512(self) -> bool:
        return set(self.features) >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

    @property
    def has_bf16_dot(self) -> bool:
        return self.has_avx512 and "avx512bf16" in self.features

    @property
    def has_byte_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to each 32-bit lane."""
        if self.is_arm:
            return "dotprod" in self.features
        return self.has_avx2 and ("avx512vnni" if self.has_avx512 else "avxvnni") in self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.has_avx2 else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    def target_machine(self) -> llvm.TargetMachine:
        features = ",".join(f"+{feature}" for feature in self.features)
        if self.triple == llvm.get_process_triple():
            # A virtual machine may lack features that its processor's name implies.
            absent = sorted(llvm.get_host_cpu_features().keys() - self.features)
            features = ",".join([*(f"-{feature}" for feature in absent), features])
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=features, opt=2, jit=True)


@functools.cache
def host() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = tuple(sorted(name for name, on in llvm.get_host_cpu_features().items() if on))
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def core_count() -> int:
    """The most threads that XLA's pool can usefully run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def optimize(module: ir.Module, target: llvm.TargetMachine) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = target.triple, str(target.target_data)
    parsed.verify()
    # The generators unroll and vectorise by themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def compile_function(module: ir.Module, name: str, machine: Machine) -> int:
    """Compiles a module and returns the address of one of its functions."""
    target = machine.target_machine()
    engine = llvm.create_mcjit_compiler(optimize(module, target), target)
    engine.finalize_object()
    address = engine.get_function_address(name)
    # The engine owns the code, which XLA's threads may run until the process ends.
    engine.detach()
    return address
