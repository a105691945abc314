"""Random PyTorch programs through an exporter and Tilery, against PyTorch in float64.

    python tests/support/program_trials.py FIRST STOP

runs those seeds, and prints each fault as the shortest part of its program that shows it.
"""

import argparse
import collections
import contextlib
import io
import logging
import traceback
import warnings
from dataclasses import dataclass, replace

import numpy as np
import onnx
import torch
from onnx_models import reference
from random_programs import Program, random_program
from torch.utils._python_dispatch import TorchDispatchMode

import tilery as ty

SIZINGS = {"fixed": 1, "open": 2, "RESIZE_FIX": 3}
"""With the number of shapes that each needs."""
TOLERANCE, FLOOR = 1e-4, 1e-6
ROUNDING = 3e-7
"""A few units in the last place of a float32."""


@dataclass(frozen=True)
class Trial:
    program: Program
    dynamo: bool
    sizing: str
    gradients: bool

    def __str__(self):
        program, exporter = self.program, "default" if self.dynamo else "TorchScript"
        return (
            f"# seed {program.seed}: {'gradients' if self.gradients else 'inference'}, {exporter} exporter, "
            f"{self.sizing}, {program.data} of {program.shapes}\n{program.source()}"
        )


@dataclass(frozen=True)
class Verdict:
    kind: str
    """"right", "ill-conditioned", "refused", "not exported", "exported wrongly" or "FAULT"."""
    detail: str = ""


def random_trial(seed):
    """Any twelve seeds in a row have every exporter, sizing and direction."""
    sizing = list(SIZINGS)[seed % 3]
    program = random_program(seed, SIZINGS[sizing])
    trial = Trial(program, bool(seed % 2), sizing, gradients=False)
    if seed % 4 < 2:
        return trial
    values = program.giving(*program.steps).module()(_tensor(program.feed(program.shapes[0]), torch.float32))
    smooth = [name for name, value in zip(program.steps, values, strict=True) if value.requires_grad]
    return replace(trial, program=program.giving(smooth[-1]), gradients=True) if smooth else trial


def exported(trial):
    program, axes = trial.program, () if trial.sizing == "fixed" else (0, 2, 3)
    example = (program.module(), (torch.from_numpy(program.feed(program.shapes[0])),))
    names = {"input_names": ["x"], "output_names": [f"y{n}" for n in range(len(program.outputs))]}
    if trial.dynamo:
        sizes = [dict.fromkeys(axes, torch.export.Dim.AUTO)] if axes else None
        return torch.onnx.export(*example, **names, dynamic_shapes=sizes, verbose=False).model_proto
    file, sizes = io.BytesIO(), {"x": {axis: f"size{axis}" for axis in axes}}
    opset = (11, 13, 17, 17, 20)[program.seed % 5]
    torch.onnx.export(*example, file, **names, dynamic_axes=sizes, dynamo=False, opset_version=opset)
    return onnx.load_from_string(file.getvalue())


class _Rounding(TorchDispatchMode):
    """Disturbs every float64 result that float32 cannot hold, as some order of float32 sums might.

    Zeros, masks and the input's ties stay exact, so Tilery is held to those.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for y in () if function.is_view else result if isinstance(result, tuple) else [result]:
            if isinstance(y, torch.Tensor) and y.dtype == torch.float64 and y.numel():
                size = y.abs().nan_to_num(0, 0)
                size = size if torch.Tag.pointwise in function.tags else size + size.median()
                y += (y.float() != y) * size * ROUNDING * torch.randn(y.shape)
        return result


def _tensor(array, dtype):
    return torch.tensor(array, dtype=dtype, requires_grad=True)


def _incoming(shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def pytorch(trial, x, dtype=torch.float64, mode=contextlib.nullcontext):
    """The outputs, and the gradients if the trial has them, by Tilery's names."""
    module, x = trial.program.module().to(dtype), _tensor(x, dtype)
    torch.set_default_dtype(dtype)
    try:
        with mode():
            found = {f"y{n}": y for n, y in enumerate(module(x))}
            if trial.gradients:
                found["y0"].backward(torch.tensor(_incoming(found["y0"].shape), dtype=dtype))
                leaves = {"x": x, **dict(module.named_parameters())}
                found |= {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    finally:
        torch.set_default_dtype(torch.float32)
    return {name: value.detach().numpy() for name, value in found.items()}


def tilery(trial, model):
    """Each input that it is run on, with the results."""
    program, graph = trial.program, ty.from_onnx(model)
    if trial.gradients:
        own = {name: value.detach().numpy() for name, value in program.module().named_parameters()}
        # An exporter folds some parameters into others, whose gradients PyTorch does not have.
        kept = [n for n, node in graph.parameters.items() if np.array_equal(own.get(n), node.value)]
        graph = ty.training_graph(graph["y0"], source_gradient="incoming", freeze_batch_norm=True)
        if "x.grad" in graph:
            graph["x.grad"].export = True
    modes = ["RESIZE_CHECK"] if trial.sizing == "RESIZE_FIX" else []
    # By default, the rounding error of a huge value may reach its whole Winograd cell.
    precision = "strict" if program.data == "huge" else "float32"
    with ty.compile(graph, threads=2, modes=modes, precision=precision) as session:
        takes_x = any(node.handle == "x" for node in graph.inputs)
        if trial.sizing == "RESIZE_FIX":
            for shape in program.shapes:
                session.resize({"x": shape} if takes_x else {})
            session.set_mode("RESIZE_FIX")
        for shape in program.shapes[trial.sizing == "open" :]:
            x = program.feed(shape)
            inputs = {"x": x} if takes_x else {}
            if not trial.gradients:
                yield x, session.run(inputs)
                continue
            found = session.run({**inputs, "incoming": _incoming(pytorch(trial, x)["y0"].shape)})
            # One that does not train is held to a gradient of zero.
            found = {**{f"{name}.grad": 0 * own[name] for name in kept}, **found}
            yield x, {name: found[name] for name in found if name.removesuffix(".grad") in ("y0", "x", *kept)}


def difference(found, wanted, slack=0.0):
    """What is wrong with `found`, or "". Where PyTorch has no finite number, anything goes."""
    if found.shape != wanted.shape or found.dtype.kind != wanted.dtype.kind:
        return f"is {found.dtype} of {found.shape}, and not {wanted.dtype} of {wanted.shape}"
    finite = np.isfinite(wanted)
    found, wanted = (np.where(finite, array, 0).astype(np.float64) for array in (found, wanted))
    allowed = TOLERANCE * (np.abs(wanted) + np.abs(wanted).sum() / max(wanted.size, 1)) + FLOOR + slack
    wrong = np.argwhere(~(np.abs(found - wanted) <= allowed))
    if not len(wrong):
        return ""
    at = tuple(wrong[0].tolist())
    return f"differs in {len(wrong)} of {found.size} places: at {at} it is {found[at]}, and not {wanted[at]}"


def _slack(trial, x, name, wanted):
    """How far rounding alone can move a result."""
    torch.manual_seed(0)
    others = [pytorch(trial, x, torch.float32), *(pytorch(trial, x, mode=_Rounding) for _ in range(12))]
    moves = [np.abs(other[name].astype(np.float64) - wanted)[np.isfinite(wanted)] for other in others]
    return 4 * np.nan_to_num(moves, nan=np.inf, posinf=np.inf).max(initial=0)


def _onnxruntime(model, x):
    """None if it cannot run the file."""
    try:
        return reference(model, {"x": x} if model.graph.input else {})
    except Exception:  # its errors have no common base
        return None


def _judged(trial, model, x, found):
    verdict = Verdict("right")
    for name, wanted in pytorch(trial, x).items():
        if name not in found or not difference(found[name], wanted):
            continue
        slack = _slack(trial, x, name, wanted)
        if not (problem := difference(found[name], wanted, slack)):
            verdict = Verdict("ill-conditioned", name)
            continue
        theirs = (_onnxruntime(model, x) or {}).get(name)
        is_the_files = theirs is not None and not difference(found[name], theirs, slack)
        return Verdict("exported wrongly" if is_the_files else "FAULT", f"at {x.shape}, {name} {problem}")
    return verdict


def _fits(trial, model, x):
    theirs, wanted = _onnxruntime(model, x), pytorch(trial, x)
    return theirs is not None and all(array.shape == wanted[name].shape for name, array in theirs.items())


def _judged_error(trial, model, error):
    """Only what Tilery does not implement may be refused, or a file that is wrong for these sizes."""
    if isinstance(error, ty.UnsupportedError):
        return Verdict("refused", str(error))
    inputs = map(trial.program.feed, trial.program.shapes)
    kinds = ty.ShapeError | ty.GraphError | ty.DTypeError
    may_be_the_files = isinstance(error, kinds) and "Tilery's" not in str(error)
    if may_be_the_files and not all(_fits(trial, model, x) for x in inputs):
        return Verdict("exported wrongly", str(error))
    return Verdict("FAULT", "".join(traceback.format_exception(error, limit=-4))[-2000:])


def judge(trial):
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            model = exported(trial)
    except Exception as error:  # nor have the exporters'
        return Verdict("not exported", str(error).partition("\n")[0])
    try:
        verdicts = [_judged(trial, model, x, found) for x, found in tilery(trial, model)]
    except Exception as error:
        return _judged_error(trial, model, error)
    return min(
        verdicts, key=lambda v: ("FAULT", "exported wrongly", "ill-conditioned", "right").index(v.kind)
    )


def shortened(trial, verdict):
    """The first step whose value shows a fault, with only the steps that it needs."""
    for name in trial.program.steps:
        part = replace(trial, program=trial.program.giving(name))
        x = _tensor(part.program.feed(part.program.shapes[0]), torch.float32)
        if part != trial and (not trial.gradients or part.program.module()(x)[0].requires_grad):
            found = judge(part)
            if found.kind == "FAULT":
                return part, found
    return trial, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    seeds = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in range(seeds.first, seeds.stop):
        print(f"seed {seed}:", end=" ", flush=True)  # before a crash could hide it
        trial = random_trial(seed)
        verdict = judge(trial)
        counts[verdict.kind] += 1
        if verdict.kind == "FAULT":
            trial, verdict = shortened(trial, verdict)
            print(f"FAULT\n{trial}\n# {verdict.detail}\n", flush=True)
        else:
            print(verdict.kind, verdict.detail[:200], flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return "FAULT" in counts


if __name__ == "__main__":
    raise SystemExit(main())
