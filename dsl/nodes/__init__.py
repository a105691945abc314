"""The nodes of a graph, and the filters that join them."""

from tilery.dsl.nodes.base import Node, TrainingPhase, checked_name
from tilery.dsl.nodes.filter import Filter, build_gradient, counts_for
from tilery.dsl.nodes.images import Allocator, ImageNode, InputNode, Operand, build_comparison, find_filter
from tilery.dsl.nodes.parameters import ConstantNode, ParameterNode, checked_parameter, is_listed
from tilery.dsl.nodes.states import BinaryGradientStateNode, GradientStateNode, LabelsNode, StateNode
from tilery.dsl.nodes.traversal import link_names, upstream

__all__ = [
    "Allocator",
    "BinaryGradientStateNode",
    "ConstantNode",
    "Filter",
    "GradientStateNode",
    "ImageNode",
    "InputNode",
    "LabelsNode",
    "Node",
    "Operand",
    "ParameterNode",
    "StateNode",
    "TrainingPhase",
    "build_comparison",
    "build_gradient",
    "checked_name",
    "checked_parameter",
    "counts_for",
    "find_filter",
    "is_listed",
    "link_names",
    "upstream",
]
