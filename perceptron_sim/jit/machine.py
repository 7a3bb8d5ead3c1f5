"""The processor that kernels are compiled for."""

import os
from functools import cache

import llvmlite.binding as llvm


def is_jit_disabled() -> bool:
    """Return whether NUMBA_DISABLE_JIT requests that kernels run as plain Python."""
    return os.environ.get("NUMBA_DISABLE_JIT", "0").strip() not in ("", "0")


@cache
def get_target_cpu() -> tuple[str, str]:
    """Return the CPU name and feature string for LLVM.

    NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX override the host's values.
    """
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", features)
    if os.environ.get("NUMBA_ENABLE_AVX", "").strip() == "0":
        features = features.replace("+avx", "-avx") + ",-avx"
    return name, features


def has_cpu_feature(feature: str) -> bool:
    return f"+{feature}" in get_target_cpu()[1].split(",")


def get_register_lane_count() -> int:
    """Return the number of float64 per vector register. Two 128-bit registers count as one."""
    return 8 if has_cpu_feature("avx512f") else 4


def create_target_machine() -> llvm.TargetMachine:
    """Return an LLVM target machine that generates JIT code for `get_target_cpu()`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # These are the relocation models that numba uses.
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(*get_target_cpu(), opt=3, reloc=relocation, jit=True)
