"""`passes=`: what the user's passes make of the module is what runs, or is refused with the reason."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from comparing import assert_close
from depth import first_of, thorough
from tvm import relax, s_tir, te, tirx
from tvm.script import tirx as T

import tilery as ty
from tilery.runtime.sandbox import Sandbox

R = relax.transform
SHAPE = (1, 4, 6, 8)
X = np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)
TARGETS = ["llvm", "metal-emulated"]
UNFUSED = ["CODEGEN_DISABLE"]


def leaky(x, slope):
    return np.where(x > 0, x, x * slope)


def slope_graph():
    return ty.Graph(ty.leaky_relu(ty.image("x", 4), 0.125, name="y"))


def network():
    """With a view, an in-place concatenation, scratch, and packed weights."""
    x = ty.image("x", 4)
    a = ty.leaky_relu(ty.conv(x, 16, 1, name="c"), 0.125, name="a")
    joined = ty.concat([a, ty.max_pool(ty.instance_norm(a), 3, 1, 1)], name="joined")
    return ty.Graph(ty.dense(ty.flatten(ty.global_avg_pool(joined)), 3, name="y"))


def in_kernels(kind, edit):
    def edit_kernels(module):
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                module[name] = tvm_ffi.structural_map(function, (kind, edit))
        return module

    return edit_kernels


def replacing(old, new):
    return in_kernels(tirx.FloatImm, lambda c: tirx.FloatImm("float32", new) if c.value == old else c)


STEEPER = replacing(0.125, 0.5)


def in_main(rewrite):
    """`rewrite(builder, name, value, named)` gives a binding's new value. `named` has earlier variables."""

    def edit_main(module):
        @relax.expr_functor.mutator
        class Rewriter(relax.PyExprMutator):
            def visit_var_binding_(self, binding):
                value = rewrite(self.builder_, binding.var.name, self.visit_expr(binding.value), named)
                named[binding.var.name] = new = self.builder_.emit(value, binding.var.name)
                self.set_var_remap(binding.var, new)

        module = R.ToNonDataflow()(module)
        main = module["main"]
        named, rewriter = {parameter.name: parameter for parameter in main.params}, Rewriter(module)
        rewriter.builder_.update_func(module.get_global_var("main"), rewriter.visit_expr(main))
        return rewriter.builder_.get()

    return edit_main


def at(name, rewrite):
    return in_main(
        lambda builder, own, value, named: rewrite(builder, value, named) if own == name else value
    )


def calling(function, name="y"):
    """Replace a call's kernel."""

    def call(builder, value, _):
        return relax.call_tir(builder.add_func(function, "own"), value.args[1], value.ty)

    return at(name, call)


def doubling_weights(module):
    def doubled(constant):
        return relax.const(constant.value.numpy() * 2)

    module["main"] = tvm_ffi.structural_map(module["main"], (tvm.ir.GenericConst, doubled))
    return module


def open_sizes(session):
    session.set_mode("RESIZE_CHECK")
    session.resize((2, 4, 5, 3))
    session.set_mode("RESIZE_FIX")


@pytest.mark.parametrize(("target", "file"), [("llvm", "model.so"), ("metal-emulated", "model.metal")])
def test_an_edited_constant_reaches_the_session_and_its_export(target, file, tmp_path):
    session = ty.compile(slope_graph(), SHAPE, target=target, modes=["DEBUG"], passes=[STEEPER])
    session.export(tmp_path / file)
    loaded = ty.load(tmp_path / file, target=target) if file.endswith("metal") else ty.load(tmp_path / file)
    for result in (
        session.run(X)["y"],
        session.clone().run(X)["y"],
        session.peek("y", X),
        loaded.run(X)["y"],
    ):
        assert_close(result, leaky(X, 0.5))
    (kernel,) = session.kernels
    assert kernel.nodes == ("y",) and "edited by a pass" in kernel.schedule
    assert all("0.5" in text and "0.125" not in text for text in (kernel.source, session.ir.script()))
    assert kernel.assembly and kernel.metal_source and "call_tir" in kernel.relax
    open_sizes(session)
    assert_close(session.run(X[..., :5])["y"], leaky(X[..., :5], 0.5))
    assert_close(ty.compile(slope_graph(), SHAPE, target=target).run(X)["y"], leaky(X, 0.125))


def test_passes_see_the_module_that_ir_shows():
    seen = []
    config = ty.SessionConfig(passes=[lambda module: seen.append(module) or module])
    plain, passed = ty.compile(graph := network(), SHAPE), ty.compile(graph, SHAPE, config)
    tvm.ir.assert_structural_equal(seen[0], plain.ir)
    tvm.ir.assert_structural_equal(passed.ir, plain.ir)
    assert passed.plan.total_bytes == plain.plan.total_bytes and passed.kernels_compiled == 0


STOCK = {
    "cleaning": lambda: [R.DeadCodeElimination(), R.CanonicalizeBindings(), R.EliminateCommonSubexpr()],
    "sequential": lambda: [tvm.transform.Sequential([R.Normalize(), R.ToNonDataflow(), R.FoldConstant()])],
    "simplifying": lambda: [tirx.transform.StmtSimplify(), tirx.transform.RemoveNoOp()],
    "legalizing": lambda: [R.LegalizeOps(), R.AnnotateTIROpPattern(), R.FuseOps(), R.FuseTIR()],
    "sorting": lambda: [R.TopologicalSort("breadth-first", "from-outputs")],
    "saving": lambda: [lambda module: tvm.ir.load_json(tvm.ir.save_json(module))],
    "symbols": lambda: [R.AttachGlobalSymbol(), R.RemovePurityChecking(), R.RemoveUnusedOutputs()],
}


@pytest.mark.parametrize(
    ("name", "target", "generic"),
    first_of([(n, t, g) for g in (False, True) for t in TARGETS for n in STOCK], 3),
)
def test_stock_passes_keep_the_results(name, target, generic):
    session = ty.compile(graph := network(), SHAPE, target=target, passes=STOCK[name]())
    if generic:
        open_sizes(session)
    assert_close(session.run(X)["y"], ty.compile(graph, SHAPE).run(X)["y"])


@pytest.mark.parametrize(("target", "generic"), first_of([(t, g) for g in (True, False) for t in TARGETS], 2))
def test_a_relax_operator_runs_once_it_is_legalized(target, generic):
    def softmax(builder, value, _):
        return relax.op.nn.softmax(builder.emit(value) * relax.const(2.0), axis=1)

    passes = [at("y", softmax), R.LegalizeOps()]
    session = ty.compile(slope_graph(), SHAPE, target=target, threads=2, modes=["DEBUG"], passes=passes)
    if generic:
        open_sizes(session)
    powers = np.exp(2 * leaky(X.astype(np.float64), 0.125))
    assert_close(session.run(X)["y"], powers / powers.sum(1, keepdims=True))
    assert [kernel.schedule for kernel in session.kernels][1:] == ["added by a pass"] * 2
    assert session.ir["main"].params[0].name == "x"


@T.prim_func(s_tir=True, private=True)
def running_sum(x: T.Buffer(SHAPE, "float32"), y: T.Buffer(SHAPE, "float32")):
    for c, h in T.grid(4, 6):
        y[0, c, h, 0] = x[0, c, h, 0]
        for w in range(1, 8):
            y[0, c, h, w] = y[0, c, h, w - 1] + x[0, c, h, w]


def mirroring(shape):
    x = te.placeholder(shape, "float32")
    return te.create_prim_func([x, te.compute(shape, lambda *i: x(*i[:-1], shape[-1] - 1 - i[-1]))])


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_in_tvmscript(target):
    session = ty.compile(slope_graph(), SHAPE, target=target, passes=[calling(running_sum)])
    assert_close(session.run(X)["y"], X.cumsum(-1))


def test_a_replaced_kernel_does_not_overwrite_its_input():
    h = ty.relu(ty.tanh(ty.image("x", 4), name="t"), name="h")
    graph = ty.Graph(ty.sigmoid(h, name="y"))

    def steps(*passes):
        session = ty.compile(graph, SHAPE, modes=["DEBUG", *UNFUSED], passes=passes)
        return {kernel.name: kernel._step for kernel in session.kernels}

    assert [slot.name for slot in steps(R.CanonicalizeBindings())["h"].overwritable] == ["t"]
    assert steps(calling(mirroring(SHAPE), "h"))["h"].overwritable == ()


def test_a_concatenation_is_in_place_only_while_that_is_safe():
    x = ty.image("x", 4)
    a, b = ty.leaky_relu(x, 0.125, name="a"), ty.tanh(x, name="b")
    graph = ty.Graph(ty.global_avg_pool(ty.concat([b, a], name="joined"), name="y"))
    whole = te.compute((1, 8, 6, 8), lambda *_: tirx.const(7, "float32"))
    filling = te.create_prim_func([te.placeholder(SHAPE, "float32"), whole])

    def run(*passes):
        session = ty.compile(graph, SHAPE, modes=["DEBUG"], passes=passes)
        return session.run(X)["y"].ravel(), "joined" in [kernel.name for kernel in session.kernels]

    for passes, second, copies in [([], leaky(X, 0.125), False), ([calling(filling, "a")], X * 0 + 7, True)]:
        found, copied = run(R.CanonicalizeBindings(), *passes)
        assert_close(found, np.concatenate([np.tanh(X), second], 1).mean((2, 3)).ravel())
        assert copied == copies


@pytest.mark.parametrize("target", first_of(TARGETS, 1))
@pytest.mark.parametrize(("name", "source"), [("b", "a"), ("y", "a"), ("y", "x")])
def test_calls_can_be_removed(name, source, target):
    a = ty.tanh(ty.image("x", 4), name="a")
    a.export = True
    graph = ty.Graph(ty.leaky_relu(ty.relu(a, name="b"), 0.125, name="y"))
    passes = [at(name, lambda _, __, named: named[source]), R.DeadCodeElimination()]
    found = ty.compile(graph, SHAPE, target=target, modes=UNFUSED, passes=passes).run(X)
    assert_close(found["a"], np.tanh(X))
    assert_close(found["y"], leaky(np.tanh(X), 0.125) if name == "b" else {"x": X, **found}[source])


def dense_graph():
    return ty.Graph(ty.dense(ty.tensor("x", (2, 4)), 3, name="y"))


def affine(session, x):
    return x @ session.parameters["y.weight"].T + session.parameters["y.bias"]


def test_an_edited_weight_follows_a_reload(tmp_path):
    session, x = ty.compile(dense_graph(), passes=[doubling_weights]), X[0, 0, :2, :4]
    for _ in range(2):
        assert_close(session.run(x)["y"], 2 * affine(session, x))
        session.reload({"y.weight": X[0, 1, :3, :4], "y.bias": np.ones(3)})
    session.export(tmp_path / "model.so")
    assert_close(ty.load(tmp_path / "model.so").run(x)["y"], 2 * affine(session, x))


def test_an_edit_to_a_kernel_that_prepares_weights_counts():
    x = ty.tensor("x", (4,))
    graph = ty.Graph(ty.add(x, ty.leaky_relu(ty.parameter("w", -np.ones(4)), 0.125), name="y"))
    session = ty.compile(graph, passes=[STEEPER])
    assert_close(session.run(np.zeros(4))["y"], np.full(4, -0.5))
    session.reload({"w": np.full(4, -4.0)})
    assert_close(session.run(np.zeros(4))["y"], np.full(4, -2.0))


def touching_every_kernel(module):
    """Every kernel computes what it did, and none is as it was written."""

    def touched(block):
        return s_tir.SBlock([], [], [], "root", tirx.SeqStmt([tirx.Evaluate(1), block.body]))

    return in_kernels(s_tir.SBlock, touched)(module)


@pytest.mark.parametrize(
    ("name", "target"),
    first_of([(n, t) for t in TARGETS for n in ("cleaning", "edited", "sorting", "sequential")], 3),
)
def test_training_takes_the_same_steps(name, target):
    h = ty.tanh(ty.dense(ty.tensor("x", (2, 4)), 4))
    loss = ty.loss(ty.dense(h, 4), "mse", labels=X[0, 1, :2, :4], name="loss")
    graph = ty.training_graph(loss, ty.Adam(0.1))
    passes = [touching_every_kernel] if name == "edited" else STOCK[name]()
    plain, passed = ty.compile(graph), ty.compile(graph, target=target, passes=passes)
    for _ in range(3):
        assert_close(*(session.run(X[0, 0, :2, :4])["loss"] for session in (passed, plain)), 1e-4)
        plain.learning_rate = passed.learning_rate = 0.05
    for handle, value in plain.parameters.items():
        assert_close(passed.parameters[handle], value, 1e-4)


def with_main(make):
    def replace_main(module):
        module["main"] = make(*module["main"].params).with_attr("global_symbol", "main")
        return module

    return replace_main


def failing(_):
    raise KeyError("mine")


@T.prim_func(s_tir=True, private=True)
def impure(x: T.Buffer(SHAPE, "float32"), y: T.Buffer(SHAPE, "float32")):
    x[0, 0, 0, 0] = y[0, 0, 0, 0]


@T.prim_func(s_tir=True, private=True)
def external(x: T.Buffer(SHAPE, "float32"), y: T.Buffer(SHAPE, "float32")):
    y[0, 0, 0, 0] = T.call_extern("float32", "missing", x[0, 0, 0, 0])


def other(dtype="float32"):
    return relax.Var("other", relax.TensorType(SHAPE, dtype))


REFUSED = {
    r"passes\[0\] \(failing\) raised KeyError: 'mine'": [failing],
    "must return an IRModule, and returned NoneType": [lambda _: None],
    "has no function 'main'": [lambda _: tvm.IRModule()],
    "signature has changed": [with_main(lambda x: relax.Function([x, other()], x, x.ty))],
    "parameter for 'x' must stay float32": [
        with_main(lambda x: relax.Function([y := other("int32")], y, y.ty))
    ],
    "must return 1 tensor.*returns 2": [with_main(lambda x: relax.Function([x], relax.Tuple([x, x])))],
    "result for 'y' must stay": [with_main(lambda x: relax.Function([x], z := relax.const(1.0), z.ty))],
    "relax.nn.relu, which has no kernel.*LegalizeOps": [at("y", lambda _, y, __: relax.op.nn.relu(y))],
    "control flow": [at("y", lambda _, y, named: relax.If(relax.const(True), y, named["x"]))],
    "alloc_tensor, which has no kernel": [R.ToNonDataflow(), R.RemovePurityChecking(), R.CallTIRRewrite()],
    "writes to its input": [calling(impure)],
    "cannot call code outside itself": [calling(external)],
    r"is float32\(4, 64\), and is given": [
        lambda m: m.update_func(m.get_global_var("leaky_relu"), mirroring((4, 64))) or m
    ],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_run_is_refused(reason):
    with pytest.raises(ty.TileryError, match=reason):
        ty.compile(slope_graph(), SHAPE, passes=REFUSED[reason])


def test_a_kernel_that_cannot_be_built_is_traced_to_the_pass():
    def widened(builder, value, _):
        return relax.op.astype(relax.op.astype(builder.emit(value), "float64"), "float32")

    with pytest.raises(ty.GraphError, match=r"whose kernel comes from a pass.*float64"):
        ty.compile(slope_graph(), SHAPE, target="metal-emulated", passes=[at("y", widened), R.LegalizeOps()])


def test_the_dashboard_shows_what_the_passes_made():
    sandbox = Sandbox(ty.compile(slope_graph(), SHAPE, passes=[STEEPER]), X)
    assert_close(sandbox.value("y"), leaky(X, 0.5))
    assert sandbox.plan([], "float16", [], sandbox.image_size(), "float32", None).total_bytes > 0
    assert ["edited by a pass" in step.schedule for step in sandbox.steps()] == [True]


def test_arguments_are_checked():
    with pytest.raises(ty.DTypeError, match="passes must be a list"):
        ty.compile(slope_graph(), passes=STEEPER)
    with pytest.raises(ty.DTypeError, match=r"passes\[1\] must be a TVM pass"):
        ty.compile(slope_graph(), passes=[STEEPER, "DeadCodeElimination"])
    with pytest.raises(ty.ArgumentError, match="tune takes no passes"):
        ty.tune(slope_graph(), SHAPE, budget_s=1, passes=[STEEPER])


def test_a_pass_that_fails_at_a_reload_changes_nothing():
    answers = [failing, doubling_weights]
    session, x = ty.compile(dense_graph(), passes=[lambda module: answers.pop()(module)]), X[0, 0, :2, :4]
    before = session.run(x)["y"]
    with pytest.raises(ty.GraphError, match="mine"):
        session.reload({"y.bias": np.ones(3)})
    np.testing.assert_array_equal(session.run(x)["y"], before)
    assert_close(before, 2 * affine(session, x))


@thorough
def test_tuning_in_compile_leaves_the_passes_for_later(tmp_path):
    session = ty.compile(slope_graph(), SHAPE, tune=1, records=tmp_path / "records.jsonl", passes=[STEEPER])
    assert_close(session.run(X)["y"], leaky(X, 0.5))
