"""Kernels for CPUs: one design, parametrized by vector width, registers and caches."""

from tilery.dsl.symbolic.lazy_tvm import require_tvm

require_tvm()
