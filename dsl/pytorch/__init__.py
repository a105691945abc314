"""Import of PyTorch modules. PyTorch is imported only when a module is."""

from typing import Any

from tilery.dsl import readers
from tilery.dsl.errors import DTypeError
from tilery.dsl.graph import Graph


def from_torch(module: Any, example_inputs: Any, dynamic_shapes: Any = None) -> Graph:
    """The graph of a PyTorch module, through `torch.export`. The module is left as it was.

    Inputs take the names of `forward`'s arguments, nodes those of their modules, and parameters and buffers
    those in the `state_dict`. The graph infers as after `module.eval()`, and trains as after
    `module.train()`. `requires_grad=False` freezes a parameter.

    Args:
        example_inputs: A tensor, a tuple of arguments, or a dict of them by name.
        dynamic_shapes: As `torch.export.export` takes them. All other sizes are fixed.

    Example:
        >>> graph = ty.from_torch(model, (torch.zeros(2, 3, 224, 224),), {"x": {0: torch.export.Dim.DYNAMIC}})
    """
    if not any(kind.__module__ == "torch.nn.modules.module" for kind in type(module).__mro__):
        hint = readers.hint_for(module)
        raise DTypeError(f"from_torch takes a torch.nn.Module, and got {type(module).__name__}{hint}")
    from tilery.dsl.pytorch import exporting, importer

    return importer.convert(exporting.exported(module, example_inputs, dynamic_shapes), module).graph
