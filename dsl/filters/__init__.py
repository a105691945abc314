"""The filters, one family to a file. Shape rule, definition and docstring stand together."""

from tilery.dsl.filters.arithmetic import add, divide, multiply, subtract
from tilery.dsl.filters.convolution import conv, conv_transpose, dense
from tilery.dsl.filters.layout import concat, flatten, identity, pad, reshape, upsample
from tilery.dsl.filters.neurons import clip, relu, sigmoid, tanh
from tilery.dsl.filters.normalization import GammaAndBeta, InstanceNormState, batch_norm, instance_norm
from tilery.dsl.filters.pooling import MaxPoolState, avg_pool, global_avg_pool, global_max_pool, max_pool
from tilery.dsl.filters.reduction import softmax
from tilery.dsl.filters.sources import constant, image, parameter, tensor

__all__ = [
    "GammaAndBeta",
    "InstanceNormState",
    "MaxPoolState",
    "add",
    "avg_pool",
    "batch_norm",
    "clip",
    "concat",
    "constant",
    "conv",
    "conv_transpose",
    "dense",
    "divide",
    "flatten",
    "global_avg_pool",
    "global_max_pool",
    "identity",
    "image",
    "instance_norm",
    "max_pool",
    "multiply",
    "pad",
    "parameter",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "subtract",
    "tanh",
    "tensor",
    "upsample",
]
