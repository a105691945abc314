"""Optimizers, with PyTorch's formulas. Each describes its step as pointwise nodes."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from tilery.dsl import checks, habits
from tilery.dsl.checks import checked_epsilon
from tilery.dsl.errors import ArgumentError, UnsupportedError, about
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.neurons import clip
from tilery.dsl.filters.reduction import reduce_sum
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr
from tilery.dsl.training.updates import Average, CountSteps, Update, Updates

LEARNING_RATE = "learning_rate"

Rule = Callable[[ImageNode, ImageNode], None]
"""Adds the updates for one parameter, given its gradient."""


@dataclass(frozen=True)
class Descend(Update, stored_as="Descend"):
    shrink: float = 0.0
    """Decoupled weight decay."""

    def next(self, old: Expr, *values: Expr) -> Expr:
        direction, rate = values
        return (old * (1 - rate * self.shrink) if self.shrink else old) - rate * direction


@dataclass(frozen=True)
class Momentum(Update, stored_as="Momentum"):
    """With dampening it also reads the step's number, since the first is not dampened."""

    momentum: float
    dampening: float = 0.0

    def next(self, old: Expr, *values: Expr) -> Expr:
        new, *step = values
        return old * self.momentum + (
            tensors.select(step[0] > 1, new * (1 - self.dampening), new) if step else new
        )


@dataclass(frozen=True)
class AddScaled(Pointwise, stored_as="AddScaled"):
    factor: float
    cheap = True

    def scalar(self, *values: Expr) -> Expr:
        return values[0] + values[1] * self.factor


@dataclass(frozen=True)
class BiasCorrection(Pointwise, stored_as="BiasCorrection"):
    """`1 / (1 - beta ** step)`."""

    beta: float

    def scalar(self, *values: Expr) -> Expr:
        if self.beta == 0:
            return tensors.constant(1)
        x = values[0] * -math.log(self.beta)
        # `1 - exp(-x)` cancels in the first steps, where four terms of its series are exact to rounding.
        series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24))))
        return 1 / tensors.select(x < 0.05, series, 1 - tirx.exp(-x))


@dataclass(frozen=True)
class AdamDirection(Pointwise, stored_as="AdamDirection"):
    eps: float

    def scalar(self, *values: Expr) -> Expr:
        mean, square, first, second = values
        return mean * first / (tirx.sqrt(square * second) + self.eps)


@dataclass(frozen=True)
class RmsDirection(Pointwise, stored_as="RmsDirection"):
    """A third input is the mean, which centres the square."""

    eps: float

    def scalar(self, *values: Expr) -> Expr:
        gradient, square, *mean = values
        spread = tensors.at_least(square - mean[0] * mean[0], 0) if mean else square
        return gradient / (tirx.sqrt(spread) + self.eps)


@dataclass(frozen=True)
class ClipFactor(Pointwise, stored_as="ClipFactor"):
    """From the sum of all squared gradients, as PyTorch's `clip_grad_norm_`."""

    limit: float

    def scalar(self, *values: Expr) -> Expr:
        return tensors.at_most(self.limit / (tirx.sqrt(values[0]) + 1e-6), 1)


def _check_fraction(what: str, value: float) -> None:
    if not 0 <= checks.number(what, value) < 1:
        raise ArgumentError(f"{what} must be at least 0 and below 1, and got {value}")


@dataclass(frozen=True)
class Optimizer(habits.Advising):
    """What all optimizers take.

    Attributes:
        lr: The learning rate at the start. `session.learning_rate` changes it without a compile.
        weight_decay: This much of each parameter is added to its gradient, after clipping.
        clip_value: Limits each element of each gradient.
        clip_norm: Then scales all gradients together, so that their L2 norm is at most this.
    """

    _advice = habits.OPTIMIZER

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_value: float | None = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        with about(type(self).__name__):
            self._check_sizes("lr", "weight_decay")
            for name in ("clip_value", "clip_norm"):
                if (limit := getattr(self, name)) is not None and not checks.number(name, limit) > 0:
                    raise ArgumentError(f"{name} must be positive or None, and got {limit}")
            self._check()

    def _check_sizes(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, checked_epsilon(checks.number(name, getattr(self, name)), name))

    def _check_flag(self, name: str) -> None:
        object.__setattr__(self, name, checks.flag(name, getattr(self, name)))

    def _check(self) -> None:
        raise NotImplementedError

    def _rule(self, updates: Updates, rate: ImageNode) -> Rule:
        raise NotImplementedError

    def _decayed(self, parameter: ImageNode, gradient: ImageNode) -> ImageNode:
        return apply(AddScaled(self.weight_decay), gradient, parameter) if self.weight_decay else gradient

    def add_updates(self, updates: Updates, gradients: Mapping[ImageNode, ImageNode]) -> None:
        """Add one step for each parameter in `gradients`."""
        rule = self._rule(updates, updates.setting(LEARNING_RATE, (), self.lr))
        if self.clip_value is not None:
            gradients = {p: clip(g, -self.clip_value, self.clip_value) for p, g in gradients.items()}
        if self.clip_norm is not None:
            squares = [reduce_sum(gradient * gradient) for gradient in gradients.values()]
            factor = apply(ClipFactor(float(self.clip_norm)), sum(squares[1:], squares[0]))
            updates.named(factor, "optimizer.clip")
            gradients = {parameter: gradient * factor for parameter, gradient in gradients.items()}
        for parameter, gradient in gradients.items():
            rule(parameter, gradient)


Kind = TypeVar("Kind", bound=type[Optimizer])
_SHARED_PLACES = 3
"""How many arguments each optimizer's signature starts with that are also PyTorch's first."""


def _in_pytorchs_order(*later: str) -> Callable[[Kind], Kind]:
    """Let an optimizer take PyTorch's `later` arguments by position, after the shared ones.

    Where its own signature has a flag in the fourth place, a lone True or False there is that flag.
    """

    def decorate(kind: Kind) -> Kind:
        init = kind.__init__
        _, *parameters = inspect.signature(init).parameters.values()
        own = [p.name for p in parameters[_SHARED_PLACES:] if p.kind is not p.KEYWORD_ONLY]

        @functools.wraps(init)
        def initialize(self: Any, *values: Any, **keywords: Any) -> None:
            rest = values[_SHARED_PLACES:]
            is_own = len(rest) == len(own) == 1 and checks.is_flag(rest[0]) and own[0] not in keywords
            with about(kind.__name__):
                if values and isinstance(values[0], Iterator | list):
                    raise ArgumentError(
                        f"takes no parameters, since it trains the graph's; write ty.{kind.__name__}(lr)"
                    )
                if len(rest) > len(later):
                    raise ArgumentError(f"takes no argument by position after {later[-1]}")
                for name, value in zip(own if is_own else later, rest, strict=False):
                    if name in keywords:
                        raise ArgumentError(f"got {name} both by position, in PyTorch's order, and by name")
                    keywords[name] = value
                if "amsgrad" in later and keywords.pop("amsgrad", False):
                    raise UnsupportedError("amsgrad is not supported")
            init(self, *values[:_SHARED_PLACES], **keywords)

        kind.__init__ = initialize  # type: ignore[method-assign]
        return kind

    return decorate


def _step_number(updates: Updates) -> ImageNode:
    """1 in the first step."""
    return updates.assign(updates.setting("optimizer.step", ()), CountSteps(wraps=False))


@_in_pytorchs_order("weight_decay", "nesterov")
@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`. See `Optimizer` for decay and clipping.

    As there, a number in the fourth place is `weight_decay`, and `nesterov` may follow it.

    Example:
        >>> graph = ty.training_graph(loss, ty.SGD(0.1, momentum=0.9, nesterov=True))
    """

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def _check(self) -> None:
        self._check_sizes("momentum", "dampening")
        self._check_flag("nesterov")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("nesterov needs a momentum, and no dampening")

    def _rule(self, updates: Updates, rate: ImageNode) -> Rule:
        step = [_step_number(updates)] if self.momentum and self.dampening else []

        def rule(parameter: ImageNode, gradient: ImageNode) -> None:
            direction = gradient = self._decayed(parameter, gradient)
            if self.momentum:
                op = Momentum(self.momentum, self.dampening)
                direction = updates.state(parameter, "momentum", op, gradient, *step)
            if self.nesterov:
                direction = apply(AddScaled(self.momentum), gradient, direction)
            updates.assign(parameter, Descend(), direction, rate)

        return rule


@_in_pytorchs_order("weight_decay", "amsgrad")
@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`; with `decoupled_weight_decay`, AdamW. See `Optimizer` for the rest.

    As there, a number in the fourth place is `weight_decay`.

    Example:
        >>> graph = ty.training_graph(loss, ty.Adam(1e-3, clip_norm=1.0))
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled_weight_decay: bool = False

    def _check(self) -> None:
        self._check_sizes("eps")
        self._check_flag("decoupled_weight_decay")
        if len(checks.listed(self.betas) or ()) != 2:
            raise ArgumentError(f"betas must be two numbers, and got {self.betas!r}")
        for beta in self.betas:
            _check_fraction("each of betas", beta)

    def _rule(self, updates: Updates, rate: ImageNode) -> Rule:
        step, betas = _step_number(updates), [float(beta) for beta in self.betas]
        corrections = [
            updates.named(apply(BiasCorrection(beta), step), f"optimizer.correction{n}")
            for n, beta in enumerate(betas, 1)
        ]
        descend = Descend(self.weight_decay if self.decoupled_weight_decay else 0.0)

        def rule(parameter: ImageNode, gradient: ImageNode) -> None:
            if not self.decoupled_weight_decay:
                gradient = self._decayed(parameter, gradient)
            mean = updates.state(parameter, "average", Average(1 - betas[0]), gradient)
            square = updates.state(parameter, "square_average", Average(1 - betas[1], squared=True), gradient)
            updates.assign(
                parameter, descend, apply(AdamDirection(self.eps), mean, square, *corrections), rate
            )

        return rule


@_in_pytorchs_order("weight_decay", "momentum", "centered")
@dataclass(frozen=True)
class RMSProp(Optimizer):
    """RMSProp, as `torch.optim.RMSprop`. See `Optimizer` for decay and clipping.

    As there, `weight_decay`, `momentum` and `centered` may follow `eps` by position.
    """

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False

    def _check(self) -> None:
        self._check_sizes("alpha", "eps", "momentum")
        self._check_flag("centered")
        _check_fraction("alpha", self.alpha)

    def _rule(self, updates: Updates, rate: ImageNode) -> Rule:
        def rule(parameter: ImageNode, gradient: ImageNode) -> None:
            gradient, share = self._decayed(parameter, gradient), 1 - self.alpha
            moments = [updates.state(parameter, "square_average", Average(share, squared=True), gradient)]
            if self.centered:
                moments.append(updates.state(parameter, "average", Average(share), gradient))
            direction = apply(RmsDirection(self.eps), gradient, *moments)
            if self.momentum:
                direction = updates.state(parameter, "momentum", Momentum(self.momentum), direction)
            updates.assign(parameter, Descend(), direction, rate)

        return rule
