"""Branch-free division and square roots for GPU kernels.

The GPU's standard operations branch on rare operands. A thread group uses so many registers that
few groups are resident, so instruction latency must be hidden within each thread. The assembler
does that by reordering instructions, but never across a branch. Each function here refines the
hardware's approximate result by Newton's method, to within the last bit. Where the refinement gives
NaN, as for an operand of 0 or infinity, the approximation was already exact. Subnormal operands are
flushed to 0.
"""

import re

_BRANCHLESS_DEFINITIONS = """
define private double @psim.divide(double %x, double %y) alwaysinline {
  %estimate = call double asm "rcp.approx.ftz.f64 $0, $1;", "=d,d"(double %y) #1000
  %negated = fneg double %y
  %error = call double @llvm.fma.f64(double %negated, double %estimate, double 1.0)
  %series = call double @llvm.fma.f64(double %error, double %error, double %error)
  %inverse = call double @llvm.fma.f64(double %estimate, double %series, double %estimate)
  %approx = fmul double %x, %inverse
  %residual = call double @llvm.fma.f64(double %negated, double %approx, double %x)
  %refined = call double @llvm.fma.f64(double %inverse, double %residual, double %approx)
  %unrefined = fmul double %x, %estimate
  %is_nan = fcmp uno double %refined, 0.0
  %result = select i1 %is_nan, double %unrefined, double %refined
  ret double %result
}

define private double @psim.root.f64(double %x) alwaysinline {
  %estimate = call double asm "rsqrt.approx.ftz.f64 $0, $1;", "=d,d"(double %x) #1000
  %initial_root = fmul double %x, %estimate
  %minus_half = fmul double %estimate, -0.5
  %error = call double @llvm.fma.f64(double %initial_root, double %minus_half, double 0.5)
  %approx = call double @llvm.fma.f64(double %initial_root, double %error, double %initial_root)
  %slope = call double @llvm.fma.f64(double %minus_half, double %error, double %minus_half)
  %minus_x = fneg double %x
  %residual = call double @llvm.fma.f64(double %approx, double %approx, double %minus_x)
  %refined = call double @llvm.fma.f64(double %residual, double %slope, double %approx)
  %is_nan = fcmp uno double %refined, 0.0
  %has_root = fcmp oge double %x, 0.0
  %is_fixed_point = and i1 %is_nan, %has_root
  %result = select i1 %is_fixed_point, double %x, double %refined
  ret double %result
}

define private float @psim.root.f32(float %x) alwaysinline {
  %estimate = call float asm "rsqrt.approx.ftz.f32 $0, $1;", "=f,f"(float %x) #1000
  %approx = fmul float %x, %estimate
  %slope = fmul float %estimate, -0.5
  %minus_x = fneg float %x
  %residual = call float @llvm.fma.f32(float %approx, float %approx, float %minus_x)
  %refined = call float @llvm.fma.f32(float %residual, float %slope, float %approx)
  %is_nan = fcmp uno float %refined, 0.0
  %has_root = fcmp oge float %x, 0.0
  %is_fixed_point = and i1 %is_nan, %has_root
  %result = select i1 %is_fixed_point, float %x, float %refined
  ret float %result
}

declare double @llvm.fma.f64(double, double, double)
declare float @llvm.fma.f32(float, float, float)
attributes #1000 = { nounwind willreturn memory(none) }
"""


def substitute_branchless_math(llvm_ir: str) -> str:
    """Return `llvm_ir` with float64 divisions and all square roots made branch-free."""
    llvm_ir = re.sub(r"(?m)^declare .*@llvm\.(fma|sqrt)\.f(32|64)\(.*", "", llvm_ir)
    llvm_ir = re.sub(
        r"fdiv double ([^\s,]+), ([^\s,]+)",
        r"call double @psim.divide(double \1, double \2)",
        llvm_ir,
    )
    return llvm_ir.replace("@llvm.sqrt.", "@psim.root.") + _BRANCHLESS_DEFINITIONS
