"""Convolutions whose groups are too thin to fill a vector, such as depthwise ones. Each lane is a group.

No sum runs over the lanes, so a dot-product instruction has nothing to pair up, and they take no microkernel.
"""
