"""How to compute it: fusion, layout, lowering to Relax and TIR, and the kernels."""
