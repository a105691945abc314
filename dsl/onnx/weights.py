"""Which of a model's initializers are one weight, and which of them train.

ONNX says neither. Exporters store equal arrays once, such as the ones and zeros of new norms, and store
constants as they do weights. This undoes both, as far as the file shows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto

from tilery.dsl.errors import about
from tilery.dsl.names import unused
from tilery.dsl.onnx import files
from tilery.dsl.onnx.torch_metadata import LITERAL, Origin, TorchMetadata

Use: TypeAlias = tuple[NodeProto, int]
"""A node, and the position of one of its inputs."""

LARGEST_EPSILON = 1e-2
_LAYERS = re.compile(r"Conv|ConvTranspose|Gemm|MatMul|PRelu|\w+Normalization")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_STATISTICS = {3: "running_mean", 4: "running_var"}
_NEED_AN_EPSILON = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Pow", 0), ("Div", 1)}
_STATE_NAME = re.compile(r"(?!val_\d|scalar_tensor|_v_\d|\d+$)[\w.]+")
"""A key of a PyTorch `state_dict`, as opposed to a name that an exporter made up."""
_EXPANSION = re.compile(r"(expand|expand_as|broadcast_to|repeat|tile)(_\d+)?")
_LIFTED_CONSTANT = re.compile(r"(.*/)?Constant(_\d+)?_output_0")


def _is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] in _STATISTICS


class Weights:
    """A model's nodes and initializers, rewritten so that each weight has a name of its own.

    Attributes:
        nodes: Copies, in order, that read the new names.
        stored_as: For each initializer, old or new, the one in the file that holds its values.
    """

    def __init__(
        self,
        model: ModelProto,
        nodes: list[NodeProto],
        tensors: dict[str, TensorProto | SparseTensorProto],
        outputs: list[str],
    ) -> None:
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
        self.stored_as = {name: name for name in tensors}
        self._tensors, self._arrays = tensors, dict[str, np.ndarray]()
        self._is_from_pytorch = model.producer_name == "pytorch"
        self._origins: dict[str, Origin | None] = {}
        self._outputs = set(outputs)
        self._taken = {*tensors, *(info.name for info in model.graph.input)}
        self._taken.update(name for node in nodes for name in node.output)
        aliases = self._take_aliases()
        self._uses = defaultdict[str, list[Use]](list)
        for node in self.nodes:
            for position, name in enumerate(node.input):
                self._uses[name].append((node, position))
        self._tie_aliases(aliases)
        if self._is_from_pytorch:
            self._tie_repeated_calls()
        metadata = TorchMetadata(model.graph)
        for name in filter(self._is_float, list(self.stored_as)):
            self._separate_origins(name, metadata)
        for name in filter(self._is_float, list(self.stored_as)):
            self._separate_statistics(name)

    def array(self, name: str) -> np.ndarray:
        stored = self.stored_as[name]
        if stored not in self._arrays:
            with about(f"initializer {stored!r}"):
                self._arrays[stored] = files.array_of(self._tensors[stored], widens=True)
        return self._arrays[stored]

    def trains(self, name: str) -> bool:
        uses, array = self._uses[name], self.array(name)
        if any(map(_is_statistic, uses)):  # the batch norm updates it
            return True
        if (origin := self._origins.get(name)) is not None:
            return origin.trains
        if _LIFTED_CONSTANT.fullmatch(name):
            return False
        if array.size != 1 or any(_LAYERS.fullmatch(node.op_type) and position for node, position in uses):
            return True
        if 0 < array.item() <= LARGEST_EPSILON and any(map(self._is_epsilon, uses)):
            return False
        # The TorchScript exporter writes literals as Constant nodes, so its scalars are the module's own.
        return array.ndim > 0 or (self._is_from_pytorch and bool(_STATE_NAME.fullmatch(name)))

    def repeated_axes(self, name: str) -> tuple[int, ...]:
        """The axes along which the exporter stored copies of one parameter, as of a class token."""
        origin, array = self._origins.get(name), self.array(name)
        if not (origin and origin.trains and _EXPANSION.fullmatch(name)) or name in self._outputs:
            return ()
        axes = [a for a, size in enumerate(array.shape) if size > 1 and (array == array.take([0], a)).all()]
        is_uniform = (array == array.flat[:1]).all()  # which hides its own shape, so only the batch is sure
        return tuple(axis for axis in axes if axis == 0 or not is_uniform)

    def _is_epsilon(self, use: Use) -> bool:
        readers = {(node.op_type, position) for node, position in self._uses[use[0].output[0]]}
        return use[0].op_type in ("Add", "Max") and bool(readers & _NEED_AN_EPSILON)

    def _is_float(self, name: str) -> bool:
        tensor = self._tensors[self.stored_as[name]]
        return isinstance(tensor, TensorProto) and tensor.data_type in _FLOATS

    def _redirect(self, uses: Iterable[Use], name: str) -> None:
        uses = list(uses)
        old = {node.input[position] for node, position in uses}
        for node, position in uses:
            node.input[position] = name
        for other in old - {name}:
            self._uses[other] = [(node, n) for node, n in self._uses[other] if node.input[n] == other]
        self._uses[name] += uses

    def _copy(self, name: str, wanted: str, uses: Iterable[Use]) -> str:
        """Give `uses` an initializer of their own, with the values of `name`."""
        copy = unused(wanted, self._taken)
        self._taken.add(copy)
        self.stored_as[copy] = self.stored_as[name]
        self._redirect(uses, copy)
        return copy

    def _take_aliases(self) -> dict[str, str]:
        """Turn each Identity of an initializer into an initializer. Returns what each one read."""
        sources: dict[str, str] = {}
        for node in self.nodes:
            is_plain = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
            source = node.input[0] if is_plain and not node.attribute else None
            if source in self.stored_as and self._is_float(source) and node.output[0] not in self._outputs:
                sources[node.output[0]], self.stored_as[node.output[0]] = source, self.stored_as[source]
        self.nodes = [node for node in self.nodes if node.output[0] not in sources]
        return sources

    def _tie_aliases(self, sources: dict[str, str]) -> None:
        """The TorchScript exporter writes a tied weight as one name, and an equal one as an Identity.

        But a weight that it folds, as by transposing, becomes a new array at each use, and so an Identity
        as well. Varied values are then equal because they are tied, unless the model has copied layers.
        """
        stored = {self.stored_as[name] for name in sources}
        varied = {name for name in stored if (self.array(name) != self.array(name).flat[:1]).any()}
        has_copies = any(_STATE_NAME.fullmatch(n) and self.stored_as[n] in varied for n in sources)
        statistics = {name for name, uses in self._uses.items() if any(map(_is_statistic, uses))}
        tied_to: dict[str, str] = {}
        for name, source in sources.items():
            source = tied_to.get(source, source)
            if self._is_from_pytorch:
                is_tied = not (_STATE_NAME.fullmatch(name) or has_copies) and self.stored_as[name] in varied
            else:
                is_tied = not statistics & {name, source}
            if is_tied or not self._uses[source]:  # which would otherwise lose its name
                tied_to[name] = source
                self._redirect(self._uses[name], source)

    def _tie_repeated_calls(self) -> None:
        """A module's later calls, with nodes such as "/act_1/PRelu", read the weights of its first."""
        by_name = {node.name: node for node in self.nodes}
        modules = {part for name in self.stored_as for part in name.split(".")}
        for node in self.nodes:
            match = re.fullmatch(r"(.*/)([^/]+)(_\d+)(/[^/]+)", node.name)
            if not match or match[2].rpartition(".")[2] + match[3] in modules:
                continue
            first = by_name.get(match[1] + match[2] + match[4], node)
            for position, (own, theirs) in enumerate(zip(node.input, first.input, strict=False)):
                is_equal = own in self.stored_as and self.stored_as[own] == self.stored_as.get(theirs)
                if is_equal and own != theirs and not _STATE_NAME.fullmatch(own):
                    self._redirect([(node, position)], theirs)

    def _separate_origins(self, name: str, metadata: TorchMetadata) -> None:
        own = metadata.of_initializer(name)
        groups = defaultdict[Origin | None, list[Use]](list)
        for use in self._uses[name]:
            groups[metadata.of_input(*use) or own].append(use)
        keeper = own if own in groups else None if None in groups else next(iter(groups), None)
        self._origins[name] = keeper
        for origin, uses in groups.items():
            if origin is not None and origin != keeper:
                wanted = f"{name}.constant" if origin == LITERAL else origin.name
                self._origins[self._copy(name, wanted, uses)] = origin

    def _separate_statistics(self, name: str) -> None:
        """No model means a running statistic to be anything else as well, so such an array was merged."""
        uses = sorted(self._uses[name], key=_is_statistic)
        roles = {position if _is_statistic((node, position)) else 0 for node, position in uses}
        for node, position in uses[1:] if len(roles) > 1 else ():
            role = _STATISTICS[position] if _is_statistic((node, position)) else f"input{position}"
            copy = self._copy(name, f"{node.output[0]}.{role}", [(node, position)])
            self._origins[copy] = self._origins.get(name)
