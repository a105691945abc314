"""Names that a PyTorch user reaches for and Tilery lacks, each with what to write instead."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from tilery.dsl.errors import TileryError

Advice: TypeAlias = Mapping[str, str]


def _table(rows: Mapping[str, str]) -> Advice:
    """Each key of `rows` is several names, with spaces between."""
    return {name: advice for names, advice in rows.items() for name in names.split()}


_STEP = "each run of ty.compile(ty.training_graph(loss, optimizer)) is a whole training step"
_NO_VALUE = "a node has no value until a run: use session.run(inputs)[handle] or session.peek(handle, inputs)"
_PICK = "a run returns a dict by handle, so pick an output first, as in results[handle]"
_SAME_NAME = (
    "argmax argmin argsort clip cos cumsum exp expand flatten log log_softmax matmul relu sigmoid "
    "sin softmax sort sqrt squeeze tanh unsqueeze"
)
_REDUCTIONS = {name: f"write ty.reduce_{name}(node, axes)" for name in ("sum", "mean", "max", "min", "prod")}
_MODEL = {
    "eval train": f"there is no such switch. A graph infers, and {_STEP}",
    "zero_grad backward step": _STEP,
    "to cpu cuda": 'ty.compile chooses the device: the CPU, or with target="metal" a GPU',
    "half bfloat16 float double": 'the precision is chosen once, as in ty.compile(graph, precision="16bit")',
    "named_parameters": "write .parameters.items()",
    "register_forward_hook": "use session.peek(handle, inputs), or set node.export = True before compile",
}

NODE = _table(
    {
        **{name: f"write ty.{name}(node, ...)" for name in _SAME_NAME.split()},
        **_REDUCTIONS,
        "view reshape": "write ty.reshape(node, shape)",
        "permute transpose T": "write ty.transpose(node, order), with the new order of all its axes",
        "size": "write node.shape, or node.shape[axis]",
        "dim ndim": "write len(node.shape)",
        "name": "write node.handle",
        "abs": "write abs(node)",
        "pow": "write node ** exponent",
        "clamp": "write ty.clip(node, low, high)",
        "chunk split unbind": "write ty.split(node, parts, axis), with a count or a list of sizes",
        "gather": "write ty.gather_elements(node, indices, axis)",
        "repeat": "write ty.tile(node, repeats)",
        "masked_fill": "write ty.where(mask, value, node)",
        "to type astype float long int bool": 'write ty.cast(node, dtype), with a name such as "float32"',
        "half double": 'set its storage, as in node.format = "float16"',
        "contiguous clone cuda": "leave it out, since the compiler decides where and how a node is stored",
        "detach": "set node.stop_gradient = True",
        "requires_grad requires_grad_": "set trainable on a parameter, or on node.filter",
        "backward": _STEP,
        "grad": 'a gradient is a node of ty.training_graph(loss), with ".grad" after the handle',
        "item numpy tolist cpu data": _NO_VALUE,
        "weight bias": "its filter has the parameters by role, in node.filter.parameters",
    }
)
GRAPH = _table(
    {
        **_MODEL,
        "run forward predict": "compile it first: ty.compile(graph).run(inputs)",
        "state_dict": "a session has that: ty.compile(graph).state_dict()",
        "load_state_dict": "compile it, and call session.reload(state_dict)",
        "modules named_modules children named_children": "list(graph) has the nodes' handles",
    }
)
SESSION = _table(
    {
        **_MODEL,
        "forward predict": "write session(inputs), or session.run(inputs) for a dict by handle",
        "load_state_dict": "write session.reload(state_dict)",
        "fit": "write ty.fit(session, batches)",
    }
)
OPTIMIZER = _table(
    {"zero_grad step": _STEP, "param_groups": "to change the rate, set session.learning_rate"},
)
RESULTS = _table(
    {
        "shape dtype size T squeeze reshape item numpy tolist detach cpu": _PICK,
        "argmax max min mean sum softmax topk": _PICK,
    }
)
PACKAGE = _table(
    {
        "nn Module Sequential": "layers are functions of nodes, such as ty.conv(x, 16, kernel=3); "
        "ty.from_torch(module, example) imports a module",
        "optim": "the optimizers are ty.SGD, ty.Adam and ty.RMSProp",
        "no_grad inference_mode": "leave it out, since only a ty.training_graph has gradients",
        "save": "write graph.save(path), or session.save(path) for a checkpoint",
        "cat": "write ty.concat(nodes, axis)",
        "stack": "write ty.concat([ty.unsqueeze(node, axis) for node in nodes], axis)",
        "permute": "write ty.transpose(node, order)",
        "clamp": "write ty.clip(node, low, high)",
        "interpolate": "write ty.resize or ty.upsample",
        "conv1d conv2d conv3d Conv2d": "write ty.conv(x, channels, kernel)",
        "Linear": "write ty.dense(x, features)",
        "zeros ones rand randn arange from_numpy": "make a NumPy array; ty.constant(array) is its node",
        **_REDUCTIONS,
    }
)


class AbsentAttributeError(TileryError, AttributeError):
    """An attribute that PyTorch has was asked for."""


def absent(owner: str, name: str, advice: Advice) -> AttributeError:
    """The error for a missing attribute, with the advice for it if there is any."""
    message = f"{owner} has no attribute {name!r}"
    return AbsentAttributeError(f"{message}; {advice[name]}") if name in advice else AttributeError(message)


class Advising:
    """A base class whose error for a missing attribute has the advice in `_advice`."""

    __slots__ = ()
    _advice: ClassVar[Advice]

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in self._advice:
                raise absent(f"{type(self).__name__!r} object", name, self._advice)
            return object.__getattribute__(self, name)  # for the usual error, or that of a property
