"""A dense layer or a convolution as a matrix product: its rows are pixels, and its columns channels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common.kernel import Declined
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.stages import row_axis
from tilery.schedules.cpu import scaling, taps
from tilery.schedules.cpu.instructions import microkernel_for, offered
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Microkernel, Operands
from tilery.schedules.cpu.rows import row_statistics
from tilery.schedules.cpu.tile import COLD_PIXELS
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine
from tilery.schedules.passes.chains import path_to
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.precision.weights import UNEVEN

LEAST_SCALED = 32
"""With fewer input channels, scaling each sum back costs more than its products save."""
UNFOLDING_CYCLES = scaling.CYCLES + 2
"""To copy one vector of a window into a row, and scale it."""


@dataclass(frozen=True)
class Product:
    """A layer as a matrix product.

    Attributes:
        axis: The axis of the input and of the output along which channels lie.
        depth: The input channels of one group.
        channels: The output channels of one group.
        unfolded: The convolution, if its windows must be unfolded into rows first.
        trimming: As in `Layer`.
    """

    pixels: Shape
    axis: int
    stride: tuple[int, ...]
    groups: int
    depth: int
    channels: int
    unfolded: Layer | None = None
    trimming: tuple[Op, ...] = ()

    @staticmethod
    def of(definition: Definition, insists: bool) -> "Product":
        anchor = definition.anchor
        if anchor and isinstance(anchor.op, Dense):
            weight = dims.fixed(definition.shape_at(anchor.sources[1]))
            rows = anchor.shape[:-1]
            if weight is None or 0 in (*weight, *rows):
                raise Declined("it is empty, or its weight has an open size")
            return Product(rows, len(rows), (1,) * len(rows), 1, weight[1], weight[0])
        layer = Layer.of(definition)
        producers = map(definition.stage_at, definition.heavy[:-1])
        if any(stage and isinstance(stage.op, Conv | Dense) for stage in producers):
            raise Declined("it has several heavy ops")
        pixels = (layer.image_count, *(slide.size for slide in layer.slides))
        sizes = (
            pixels,
            1,
            (1, *(slide.stride for slide in layer.slides)),
            layer.groups,
            layer.depth,
            layer.channels,
        )
        if all(slide.kernel == 1 and slide.before == 0 and slide.is_inside for slide in layer.slides):
            return Product(*sizes, None, layer.trimming)
        if layer.groups == 1 and len(definition.heavy) == 1 and (layer.is_sparse or insists):
            return Product(*sizes, layer, layer.trimming)
        raise Declined("its windows overlap, so that unfolding them would copy much twice")

    def microkernel(self, definition: Definition, machine: Machine, knobs: Knobs) -> Microkernel:
        plain = microkernel_for(definition.arithmetic, machine, Operands.CODES)
        scaled = offered(definition.arithmetic, machine, Operands.SCALED)
        is_simple = not definition.repacks and self.groups == 1
        # Gains even out the channels, so that reason alone does not count.
        is_exact_enough = scaling.error(self.taps * self.depth) <= scaling.MOST_ERROR
        is_safe = definition.plain_sums in ("", UNEVEN) and is_exact_enough
        if plain.depth > 1 or not (scaled and is_simple and is_safe):
            return plain
        if self.unfolded:
            return (
                scaled[0] if knobs.flag("scaled", _repays_scaling(self.unfolded, scaled[0], plain)) else plain
            )
        saved = self.channels * (1 / plain.rate - 1 / scaled[0].rate) * plain.lanes
        is_starved = machine.outgrows_cache(self.weight_bytes) and self.typical_pixels <= COLD_PIXELS
        pays = saved > scaling.CYCLES + scaling.ROW_CYCLES * plain.lanes / self.depth
        return (
            scaled[0] if knobs.flag("scaled", is_starved or (pays and self.depth >= LEAST_SCALED)) else plain
        )

    def output_index(self, pixel: Expr, channel: Expr) -> Index:
        at = tensors.unravel(pixel, self.pixels)
        return (*at[: self.axis], channel, *at[self.axis :])

    def input_index(self, pixel: Expr, channel: Expr) -> Index:
        at = [i * stride for i, stride in zip(tensors.unravel(pixel, self.pixels), self.stride, strict=True)]
        return (*at[: self.axis], channel, *at[self.axis :])

    @property
    def taps(self) -> int:
        return self.unfolded.planes * self.unfolded.taps if self.unfolded else 1

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.taps * self.depth * self.channels * FLOAT_BYTES

    @property
    def typical_pixels(self) -> int:
        """A guess, if it is open. Images are large and come one at a time. Vectors come in dozens."""
        each = dims.typical(dims.volume(self.pixels[1:]), 4096)
        return dims.typical(dims.volume(self.pixels), 48 if each == 1 else each)

    @contextmanager
    def row(self, kernel: Kernel, pixel: Expr) -> Iterator[Callable[[Expr], Expr]]:
        """Gives the function that reads a pixel's channels, after any norm that the kernel has claimed."""
        definition, source = kernel.definition, kernel.source(0)

        def read(channel: Expr) -> Expr:
            return kernel.read(source, self.input_index(pixel, channel))

        if len(definition.heavy) == 1:
            yield read
            return
        assert definition.anchor is not None
        norm, start = definition.heavy[0], self.input_index(pixel, tensors.size(0))
        with row_statistics(kernel, norm, kernel.trace(norm, definition.anchor.sources[0], start)):
            yield read


def _repays_scaling(layer: Layer, scaled: Microkernel, plain: Microkernel) -> bool:
    """Only for strided windows, which overlap little, and for which Winograd's weights are largest."""
    is_strided = min(layer.window.stride) > 1 and layer.depth >= LEAST_SCALED and not taps.pays(layer)
    saved = layer.channels * (1 / plain.rate - 1 / scaled.rate) * plain.lanes
    return is_strided and saved > 2 * UNFOLDING_CYCLES


def scaled_unfolding(definition: Definition, machine: Machine) -> Microkernel | None:
    """The microkernel, if unfolding and scaling a convolution's windows beats float32."""
    try:
        product = Product.of(definition, insists=True)
    except Declined:
        return None
    microkernel = product.microkernel(definition, machine, Knobs())
    return microkernel if product.unfolded and microkernel.operands is Operands.SCALED else None


def channel_axis(layer: Tensor) -> int | None:
    """The axis of its input's channels, if it is a dense layer or a 1×1 convolution with nothing special."""
    if isinstance(layer.op, Dense):
        return len(layer.shape) - 1
    if not isinstance(layer.op, Conv) or layer.op.groups > 1:
        return None
    window = layer.op.window
    is_unpadded = isinstance(window.padding, str) or all(pad == (0, 0) for pad in window.padding)
    return 1 if is_unpadded and {*window.kernel, *window.stride} == {1} else None


def is_plain_product(graph: Graph, layer: Tensor) -> bool:
    """Whether `Product` takes it as it is, with no unfolding."""
    if channel_axis(layer) is None or 0 in layer.shape:
        return False
    weight = dims.fixed(graph[layer.sources[1]].shape)
    return weight is not None and 0 not in weight


def claim_norm(graph: Graph, layer: Tensor) -> list[Tensor]:
    """A layer norm or an RMS norm over a product's input channels. It is applied as rows are staged."""
    if not is_plain_product(graph, layer) or (axis := channel_axis(layer)) is None:
        return []

    def is_norm(tensor: Tensor, own_axis: int) -> bool:
        return row_axis(tensor.op) == own_axis and not isinstance(tensor.op, Softmax)

    is_read_once = layer.sources[0] not in layer.sources[1:]
    return path_to(graph, graph[layer.sources[0]], axis, is_norm) if is_read_once else []
