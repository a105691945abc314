"""The passes over a graph, before any kernel is written: values, fusion, order and layout."""
