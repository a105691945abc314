"""One level of Strassen's algorithm, which takes seven products of half the size in place of eight.

A matrix is cut into quarters by pairs of neighbouring rows, by the two halves of the depth, and by pairs of
neighbouring weight panels. `formulas.py` has the algebra, `rule.py` the blocking and the parallel loop, and
`task.py` the body of that loop.
"""
