"""The pieces that CPU and GPU kernels are both built from."""

from tilery.dsl.symbolic.lazy_tvm import require_tvm

require_tvm()
