"""What to compute: nodes, filters, graphs, and modes and workspaces as descriptions.

Imports within the package only point down. The few methods of nodes and graphs that need a higher module
call a `Hook`, and this file connects them all.
"""

import os

from tilery.dsl import filters, graph, nodes
from tilery.dsl.filters import comparisons
from tilery.dsl.training import gradients


def _save(saved: graph.Graph, path: str | os.PathLike[str]) -> None:
    from tilery.dsl.saving import graph_file  # slow to import

    graph_file.save(saved, path)


def _load(path: str | os.PathLike[str]) -> graph.Graph:
    from tilery.dsl.saving import graph_file  # slow to import

    return graph_file.load(path)


nodes.find_filter.connect(lambda name: getattr(filters, name))
nodes.build_comparison.connect(comparisons.compare)
nodes.build_gradient.connect(gradients.by_hand)
graph.save_file.connect(_save)
graph.load_file.connect(_load)
