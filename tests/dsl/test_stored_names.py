"""Files name a class by its stored name, which a rename in Python leaves alone."""

from dataclasses import dataclass

import pytest

import tilery as ty
from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.neurons import Relu
from tilery.dsl.filters.norms.batch import BatchNormFilter
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Move
from tilery.dsl.saving import attributes, graph_file
from tilery.dsl.symbolic.dims import Symbol


def test_renaming_classes_changes_no_graph_file(tmp_path):
    def graph():
        return ty.Graph(ty.relu(ty.batch_norm(ty.conv(ty.image("x", 3), 4, 3))))

    before = graph_file.describe(graph())
    graph().save(tmp_path / "g")
    names = {kind: kind.__name__ for kind in (Conv, Relu, Window, Symbol, BatchNormFilter)}
    try:
        for kind in names:
            kind.__name__ = kind.__qualname__ = "Renamed"
        attributes.stored_classes.cache_clear()
        assert graph_file.describe(graph()) == before
        assert graph_file.describe(ty.Graph.load(tmp_path / "g")) == before
    finally:
        for kind, name in names.items():
            kind.__name__ = kind.__qualname__ = name


def test_every_op_has_a_stored_name():
    ops = attributes.built_in_ops()
    assert [op for op in ops if attributes.stored_classes().get(op.stored_name) is not op] == []


def test_an_op_from_elsewhere_is_encoded_by_its_own_name_but_kept_out_of_graph_files():
    @dataclass(frozen=True)
    class Packing(Move, stored_as="Pack"):
        width: int

        def shape(self, x):
            return x

    class Unnamed(Relu):
        pass

    assert attributes.encode(Packing(4)) == {"Pack": {"width": 4}}
    with pytest.raises(ty.UnsupportedError, match="Unnamed cannot be stored"):
        attributes.encode(Unnamed())
    with pytest.raises(ty.UnsupportedError, match="Packing cannot be stored"):
        graph_file.describe(ty.Graph(ty.Filter(Packing(4), [ty.image("x")]).result))
