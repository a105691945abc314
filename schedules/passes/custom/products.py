"""Recognizing a sum of products as a matrix product or a convolution, in any order of axes and operands."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl.filters.convolution import Conv, ConvWeightGradient
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, formulas
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.formulas import ZERO, Formula
from tilery.dsl.symbolic.indices import formula_of
from tilery.schedules.passes.custom import affine
from tilery.schedules.passes.custom.affine import LinearForm
from tilery.schedules.passes.custom.pieces import Extents, Pieces
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.precision.magnifiers import is_steep

LEAST_PRODUCTS = 50_000
"""The fewest multiplications that are worth lifting. Fewer take microseconds as they are written."""
LEAST_SIDE = 8
"""The fewest rows, columns and terms. With less, too little is reused to repay rearranging the operands."""
WIDEST_WINDOW, MOST_SPATIAL_AXES = 15, 3
"""The most taps along an axis, and the most axes, of a window that is taken for a convolution's."""
_SUM_COMBINERS = ("Add", ("value", 0), ("value", 1)), ("Add", ("value", 1), ("value", 0))


@dataclass(frozen=True)
class _Product:
    """A sum of `x * weight`, with its axes classified. They are the stage's own and then the summed ones.

    Attributes:
        groups: The stage's axes that both factors have.
        rows: Those that only `x` has.
        columns: Those that only `weight` has.
        depth: The summed axes that both have.
        windows: Each index of `x` of the form `position * stride + tap * dilation`.
    """

    x: Formula
    weight: Formula
    groups: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]
    windows: list[LinearForm]

    @property
    def positions(self) -> list[int]:
        return [position for (position, _), _ in self.windows]

    @property
    def taps(self) -> list[int]:
        return [tap for _, (tap, _) in self.windows]


def _factors(term: Formula) -> list[Formula]:
    """The factors of a product, flattened."""
    match term:
        case ("Mul", a, b):
            return [*_factors(a), *_factors(b)]
        case ("select", condition, ("Mul", _, _) as inner, zero) if zero == ZERO:
            # A padding's condition may move into the factor that it guards. A mask's may not, since a NaN
            # in another factor would then show.
            forms, factors = affine.forms_in(condition), _factors(inner)
            for number, factor in enumerate(factors):
                if forms and all(len(form) == 2 for form in forms) and forms <= affine.forms_in(factor):
                    return [*factors[:number], ("select", condition, factor, zero), *factors[number + 1 :]]
    return [term]


def _recognized(factors: Sequence[Formula], column: int, rank: int, shape: Shape) -> _Product | None:
    """The factors as a product in which `weight` is those that use the axis `column`, if they form one."""
    sides = [
        [f for f in factors if any(axis == column for form in affine.forms_in(f) for axis, _ in form) == side]
        for side in (False, True)
    ]
    if not all(sides):
        return None
    x, weight = (functools.reduce(lambda a, b: ("Mul", a, b), side) for side in sides)
    x_forms, weight_forms = affine.forms_in(x), affine.forms_in(weight)
    windows: list[LinearForm] = sorted(
        form for form in x_forms if len(form) == 2 and form[0][0] < rank <= form[1][0] and form[1][1] > 0
    )
    if any(len(form) != 1 or form[0][1] != 1 for form in (x_forms - {*windows}) | weight_forms):
        return None
    in_x, in_weight = ({form[0][0] for form in forms if len(form) == 1} for forms in (x_forms, weight_forms))
    own, summed = {*range(rank)}, {*range(rank, len(shape))}
    product = _Product(
        x,
        weight,
        groups=sorted(in_x & in_weight & own),
        rows=sorted((in_x - in_weight) & own),
        columns=sorted((in_weight - in_x) & own),
        depth=sorted(in_x & in_weight & summed),
        windows=windows,
    )
    found = [
        *product.groups,
        *product.rows,
        *product.columns,
        *product.depth,
        *product.positions,
        *product.taps,
    ]
    is_each_once = sorted(found) == [axis for axis, size in enumerate(shape) if size != 1]
    return product if is_each_once and {*product.taps} <= in_weight - in_x else None


def _typical_volume(shape: Shape, axes: Sequence[int]) -> int:
    return dims.typical_volume(tuple(shape[axis] for axis in axes))


def _fit_a_window(shape: Shape, axes: Sequence[int]) -> bool:
    return all(dims.below(shape[axis], WIDEST_WINDOW + 1) for axis in axes)


def _is_weight_gradient(product: _Product, shape: Shape) -> bool:
    """Whether the positions are the window and the sum runs over the pixels, as for a weight's gradient."""
    is_smaller = _typical_volume(shape, product.positions) < _typical_volume(shape, product.taps)
    return is_smaller and _fit_a_window(shape, product.positions)


def _is_profitable(product: _Product, shape: Shape) -> bool:
    """Whether a built-in op takes the product, and is likely to be faster than the kernel as written."""
    sides = [*product.rows, *product.positions], product.columns, [*product.depth, *product.taps]
    if (
        min(_typical_volume(shape, axes) for axes in sides) < LEAST_SIDE
        or len(product.windows) > MOST_SPATIAL_AXES
    ):
        return False
    is_gradient = _is_weight_gradient(product, shape)
    channels = (*product.groups, *product.columns, *(product.rows if is_gradient else product.depth))
    is_fixed = dims.fixed(tuple(shape[axis] for axis in channels)) is not None
    return not product.windows or (is_fixed and (is_gradient or _fit_a_window(shape, product.taps)))


def lifted(pieces: Pieces, number: int) -> Tensor | None:
    """A stage computed by built-in ops, or None unless it is a matrix product or a convolution."""
    own, body = pieces.stages[number]
    if body[0] != "reduce" or body[1] not in _SUM_COMBINERS or body[2] != ZERO or body[4][0] == "let":
        return None
    extents, rank = (*own, *body[3]), len(own)
    shape = pieces.shape(extents)
    if any(dims.below(size, 1) for size in shape) or dims.typical_volume(shape) < LEAST_PRODUCTS:
        return None
    term = formulas.with_axes(body[4], {axis: formula_of(0) for axis, size in enumerate(shape) if size == 1})
    # A tap that is subtracted, as in a true convolution, is counted from its other end.
    mirrored = {
        form[1][0]
        for form in affine.forms_in(term)
        if len(form) == 2 and form[1][0] >= rank and form[1][1] < 0
    }
    term = formulas.with_axes(
        term, {tap: ("Sub", ("Sub", extents[tap], formula_of(1)), ("axis", tap)) for tap in mirrored}
    )
    ways = (_recognized(_factors(term), column, rank, shape) for column in reversed(range(rank)))
    found = [product for product in ways if product and _is_profitable(product, shape)]
    if not found:
        return None
    product = min(found, key=lambda product: not _is_static(pieces, product.weight))
    for earlier in sorted(pieces.needed_by(term)):  # both factors and the rest of the kernel may need it
        if not pieces.is_inlined(earlier):
            pieces.tensor(earlier)
    sums, axes = (_convolution if product.windows else _matrix_product)(pieces, product, extents)
    result = pieces.reshaped(sums, tuple(shape[axis] for axis in axes))
    return pieces.reshaped(
        pieces.transposed(result, sorted(range(len(axes)), key=axes.__getitem__)), shape[:rank]
    )


def _read_by(pieces: Pieces, formula: Formula) -> list[Tensor | None]:
    """The kernel's inputs that a formula reads after inlining, and None for each stage that it reads."""
    loads = formulas.loads(pieces.inlined(formula) or formula)
    return [pieces.stored[load[1]] if load[1] not in pieces.stages else None for load in loads]


def _is_static(pieces: Pieces, formula: Formula) -> bool:
    return all(x and pieces.graph.facts[x.id].static for x in _read_by(pieces, formula))


def _plain_sums(pieces: Pieces, product: _Product) -> str:
    """Why the product must be computed as plain sums, without Winograd and the like, or "" if it need not.

    The analyses of precision have seen the kernel's parameters and its readers, but not its inside.
    """
    if any(is_steep(body) for _, body in pieces.stages.values()):
        return "its kernel magnifies noise"
    is_given = product.weight[0] == "load" and product.weight[1] not in pieces.stages
    is_known = is_given and all(x and x.op is None for x in _read_by(pieces, product.weight))
    return pieces.node.plain_sums or ("" if is_known else "its weights are computed")


def _operand(
    pieces: Pieces, factor: Formula, forms: Sequence[LinearForm], extents: Sequence[Formula]
) -> Tensor:
    """A factor as an array with an axis for each form."""
    return pieces.computed(tuple(extents), affine.with_forms_as_axes(factor, forms))


def _with_merged_axes(pieces: Pieces, factor: Formula, extents: Extents, *runs: Sequence[int]) -> Tensor:
    """A factor as an array that has one axis for each run of the stage's axes."""
    axes = [axis for run in runs for axis in run]
    array = _operand(pieces, factor, [((axis, 1),) for axis in axes], [extents[axis] for axis in axes])
    return pieces.reshaped(array, tuple(_merged_size(pieces, extents, run) for run in runs))


def _merged_size(pieces: Pieces, extents: Extents, axes: Sequence[int]) -> Size:
    return dims.volume(pieces.shape([extents[axis] for axis in axes]))


def _matrix_product(pieces: Pieces, product: _Product, extents: Extents) -> tuple[Tensor, list[int]]:
    """The product as a dense layer or a matmul, and the order of the stage's axes in its result."""
    batch = [[axis] for axis in product.groups]
    x = _with_merged_axes(pieces, product.x, extents, *batch, product.rows, product.depth)
    is_fixed = dims.fixed(pieces.shape([extents[axis] for axis in (*product.columns, *product.depth)]))
    if not batch and is_fixed and _is_static(pieces, product.weight):
        weight = _with_merged_axes(pieces, product.weight, extents, product.columns, product.depth)
        result = pieces.emit(Dense(), x, weight, plain_sums=_plain_sums(pieces, product))
    else:
        result = pieces.emit(
            Matmul(),
            x,
            _with_merged_axes(pieces, product.weight, extents, *batch, product.depth, product.columns),
        )
    return result, [*product.groups, *product.rows, *product.columns]


def _convolution(pieces: Pieces, product: _Product, extents: Extents) -> tuple[Tensor, list[int]]:
    """As `_matrix_product`, by a convolution or the gradient of a convolution's weight."""
    groups, taps = product.groups, [[tap] for tap in product.taps]
    count = dims.typical(_merged_size(pieces, extents, groups))
    if _is_weight_gradient(product, pieces.shape(extents)):
        swapped = [form[::-1] for form in product.windows]
        image, window = _image(pieces, product.x, extents, product.depth, [*groups, *product.rows], swapped)
        other = _with_merged_axes(
            pieces, product.weight, extents, product.depth, [*groups, *product.columns], *taps
        )
        op: Op = ConvWeightGradient(window, count)
        axes = [*groups, *product.columns, *product.rows, *product.positions]
    else:
        channels = [*groups, *product.depth]
        image, window = _image(pieces, product.x, extents, product.rows, channels, product.windows)
        other = _with_merged_axes(
            pieces, product.weight, extents, [*groups, *product.columns], product.depth, *taps
        )
        op, axes = Conv(window, count), [*product.rows, *groups, *product.columns, *product.positions]
    return pieces.emit(op, image, other, plain_sums=_plain_sums(pieces, product)), axes


def _image(
    pieces: Pieces,
    factor: Formula,
    extents: Extents,
    batch: list[int],
    channels: list[int],
    windows: list[LinearForm],
) -> tuple[Tensor, Window]:
    """A factor as a channels-first image, and the window to slide over it.

    Args:
        windows: For each spatial axis, the output pixel's axis and the stride, then the tap's and the
            dilation.
    """
    (pixels, stride), (taps, dilation) = (zip(*side, strict=True) for side in zip(*windows, strict=True))
    kernel = tuple(map(dims.typical, pieces.shape([extents[tap] for tap in taps])))
    window = Window(kernel, stride, dilation, ((0, 0),) * len(taps))
    forms: list[LinearForm] = [
        *(((axis, 1),) for axis in (*batch, *channels)),
        *(tuple(sorted(w)) for w in windows),
    ]
    padded = [extents[axis] for axis in (*batch, *channels)]
    for pixel, step, span in zip(pixels, stride, window.span, strict=True):
        count: Formula = "cast", "int64", extents[pixel]
        padded.append(("Add", ("Mul", count, formula_of(step)), formula_of(span - step)))
    if unpadded := _unpadded(pieces, factor, forms, padded, stride):
        image, window = unpadded[0], window.with_pads(unpadded[1])
    else:
        image = _operand(pieces, factor, forms, padded)
    front = _merged_size(pieces, extents, batch), _merged_size(pieces, extents, channels)
    return pieces.reshaped(image, (*front, *image.shape[-len(taps) :])), window


def _unpadded(
    pieces: Pieces,
    factor: Formula,
    forms: Sequence[LinearForm],
    padded: Sequence[Formula],
    stride: Sequence[int],
) -> tuple[Tensor, list[tuple[int, int]]] | None:
    """If the factor is a whole array with zeros around it: that array, and the padding."""
    match pieces.inlined(factor):
        case ("select", condition, ("load", number, *index), zero) if (
            zero == ZERO and number in pieces.stored
        ):
            limits, places = affine.bounds_in(condition, pieces.sizes), list(map(affine.affine_of, index))
        case _:
            return None
    x, front = pieces.stored[number], len(forms) - len(stride)
    read = {
        place.form: (axis, place.offset) for axis, place in enumerate(places) if place and x.shape[axis] != 1
    }
    if limits is None or None in places or {*read} != {*forms} or len(read) != sum(n != 1 for n in x.shape):
        return None
    pads, expected = [], set()
    for form, reach, step in zip(forms, pieces.shape(padded), (1,) * front + (*stride,), strict=True):
        size, (before,) = x.shape[read[form][0]], pieces.shape([("Sub", formula_of(0), read[form][1])])
        after = reach - size - before
        if not isinstance(before, int) or not isinstance(after, int) or before < 0 or after <= -step:
            return None
        pads.append((before, max(after, 0)))
        expected |= {(form, before, True), (form, size + before, False)}
        needed = [(form, before, True)] * (before > 0) + [(form, size + before, False)] * (after > 0)
        if not {*needed} <= {*limits}:
            return None
    if not {*limits} <= expected or any(pad != (0, 0) for pad in pads[:front]):
        return None
    order = iter(read[form][0] for form in forms)
    moved = pieces.transposed(x, [axis if size == 1 else next(order) for axis, size in enumerate(x.shape)])
    return pieces.reshaped(moved, tuple(size for size in moved.shape if size != 1)), pads[front:]
