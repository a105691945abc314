"""`quantize`: from a float graph and some typical inputs to a graph with 8-bit layers."""
