"""How to compute it: fusion, layout, lowering to Relax and TIR, and the kernels."""

from tilery.dsl.lazy_tvm import require_tvm

require_tvm()
