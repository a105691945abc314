"""The languages that image_kernels.py's pipelines are written in."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tvm import te

from benchmarks.image_kernels import Image, Stencil

AUTOSCHEDULERS = "Adams2019", "Mullapudi2016", "Li2018"


class TensorExpressions:
    exp, sqrt, minimum, maximum = map(staticmethod, (te.exp, te.sqrt, te.min, te.max))

    def stage(self, shape: Sequence[int], element: Image) -> Any:
        return te.compute(shape, lambda *at: element(*at))

    def clamped(self, image: Image, shape: Sequence[int]) -> Image:
        return lambda *at: image(*(te.max(te.min(i, n - 1), 0) for i, n in zip(at, shape, strict=True)))

    def total(self, shape: Sequence[int], window: Sequence[int], term: Image) -> Any:
        taps = [te.reduce_axis((0, n)) for n in window]
        return te.compute(shape, lambda *at: te.sum(term(*at, *(tap.var for tap in taps)), axis=taps))

    def real(self, x: Any) -> Any:
        return x.astype("float32")


class Halide:
    """Halide lists the innermost axis first."""

    def __init__(self) -> None:
        import halide

        self.hl, self.last = halide, None
        self.exp, self.sqrt, self.minimum, self.maximum = halide.exp, halide.sqrt, halide.min, halide.max
        self.real = halide.f32

    def stage(self, shape: Sequence[int], element: Image) -> Image:
        at = [self.hl.Var(f"i{axis}") for axis in range(len(shape))]
        value, function = element(*at), self.hl.Func()
        function[at[::-1]] = self.hl.f32(value)
        self.last = function
        return lambda *index: function[index[::-1]]

    def clamped(self, image: Image, shape: Sequence[int]) -> Image:
        hl = self.hl
        return lambda *at: image(
            *(hl.clamp(hl.likely(i + 0), 0, n - 1) for i, n in zip(at, shape, strict=True))
        )

    def total(self, shape: Sequence[int], window: Sequence[int], term: Image) -> Image:
        taps = self.hl.RDom([(0, n) for n in window[::-1]])
        result = self.stage(shape, lambda *_: 0.0)
        function: Any = self.last
        at = function.args()
        function[at] += term(*at[::-1], *(taps[n] for n in reversed(range(len(window)))))
        return result


def by_halide(stencil: Stencil, image: np.ndarray, scheduler: str) -> Callable[[], np.ndarray]:
    """The pipeline on one thread, as an autoscheduler arranges it for exactly this size."""
    language = Halide()
    hl, box = language.hl, [(0, n) for n in stencil.shape[::-1]]
    folder = Path(inspect.getfile(hl)).parent
    hl.load_plugin(str(next(folder.glob(f"lib*/libautoschedule_{scheduler.lower()}.*"))))
    given = hl.ImageParam(hl.Float(32), len(box))
    given.set_estimates(box)
    with warnings.catch_warnings(action="ignore"):  # that Python's floats become float32
        stencil.pipeline(language, lambda *at: given[at[::-1]], stencil.shape)
    output: Any = language.last
    output.set_estimates(box)
    pipeline, target = hl.Pipeline(output), hl.get_host_target()
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, {"parallelism": "1"}))
    result = np.empty_like(image)
    run = partial(pipeline.compile_to_callable([given], target), hl.Buffer(image), hl.Buffer(result))
    return lambda: (run(), result)[1]
