"""Compares `onnx_qat.training` with what onnxruntime-training 1.19.2 recorded in `tests/fixtures/ort`."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_qat
from onnx_qat.training import api, artifacts, onnxblock
from tests.python.support.graphs import float_model
from tests.python.support.paths import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures/ort"
CASES = ["mlp_float", "mlp_qdq", "cnn_qdq", "mlp_resume"]
MLP = FIXTURES / "mlp_float"


def expected(case):
    return json.loads((FIXTURES / case / "expected.json").read_text())


def batch_of(case):
    arrays = dict(np.load(FIXTURES / case / "batch.npz"))
    labels = arrays.pop("labels")
    return [*arrays.values(), labels]


def loss_of(outputs):
    """The fixtures' graphs also return their logits."""
    return float(outputs[0] if isinstance(outputs, tuple) else outputs)


class Run:
    def __init__(self, folder, checkpoint="checkpoint", prefix=""):
        self.state = api.CheckpointState.load_checkpoint(folder / f"{prefix}{checkpoint}")
        graphs = [folder / f"{prefix}{name}_model.onnx" for name in ("training", "eval", "optimizer")]
        self.module = api.Module(graphs[0], self.state, graphs[1])
        self.optimizer = api.Optimizer(graphs[2], self.module)
        self.optimizer.set_learning_rate(0.01)

    def losses(self, batch, steps=5):
        losses = []
        for _ in range(steps):
            losses.append(loss_of(self.module.train()(*batch)))
            self.optimizer.step()
            self.module.lazy_reset_grad()
        return losses


def assert_follows(run, case, tolerance):
    theirs = expected(case)
    batch = batch_of(case)
    assert loss_of(run.module.eval()(*batch)) == pytest.approx(theirs["eval_loss_before"], rel=tolerance)
    assert run.losses(batch) == pytest.approx(theirs["losses"], rel=tolerance)
    assert loss_of(run.module.eval()(*batch)) == pytest.approx(theirs["eval_loss_after"], rel=tolerance)


def generate(folder, model=MLP / "model.onnx", **options):
    options = {"loss": artifacts.LossType.CrossEntropyLoss, "optimizer": artifacts.OptimType.AdamW, **options}
    artifacts.generate_artifacts(model, artifact_directory=folder, **options)


def logits_in_onnxruntime(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def cross_entropy(logits, labels):
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]


@pytest.mark.parametrize("case", CASES)
def test_their_artifacts_follow_their_losses(case):
    run = Run(FIXTURES / case)
    assert_follows(run, case, 1e-3)
    tensors = np.load(FIXTURES / case / "expected_tensors.npz")
    for name, parameter in run.state.parameters:
        np.testing.assert_allclose(parameter.data, tensors[f"param_after5/{name}"], atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_our_artifacts_follow_their_losses(case, tmp_path):
    model = onnx.load(FIXTURES / case / "model.onnx")
    before = model.SerializeToString()
    outputs = [model.graph.output[0].name]
    generate(
        tmp_path, model, requires_grad=expected(case)["requires_grad"], prefix="net_", additional_output_names=outputs
    )
    assert model.SerializeToString() == before
    names = {"net_checkpoint", "net_eval_model.onnx", "net_optimizer_model.onnx", "net_training_model.onnx"}
    assert {path.name for path in tmp_path.iterdir()} == names
    for name in ("eval", "training"):
        onnx.checker.check_model(tmp_path / f"net_{name}_model.onnx", full_check=True)
        ours = onnx.load(tmp_path / f"net_{name}_model.onnx").graph
        theirs = onnx.load(FIXTURES / case / f"{name}_model.onnx").graph
        assert [info.name for info in ours.input] == [info.name for info in theirs.input]
        assert [info.name for info in ours.output[1:]] == [info.name for info in theirs.output[1:]]
    assert_follows(Run(tmp_path, prefix="net_"), case, 1e-3)


class WithLoss(onnxblock.TrainingBlock):
    def __init__(self):
        super().__init__()
        self.loss = onnxblock.loss.CrossEntropyLoss()

    def build(self, output):
        return self.loss(output)


@pytest.mark.parametrize("case", CASES)
def test_artifacts_from_blocks_follow_their_losses(case, tmp_path):
    model = onnx.load(FIXTURES / case / "model.onnx")
    block = WithLoss()
    for name in expected(case)["requires_grad"]:
        block.requires_grad(name)
    with onnxblock.base(model):
        block(model.graph.output[0].name)
    optimizer = onnxblock.optim.AdamW()
    with onnxblock.empty_base():
        optimizer(block.parameters())
    graphs = (*block.to_model_proto(), optimizer.to_model_proto())
    for name, graph in zip(("training", "eval", "optimizer"), graphs, strict=True):
        onnx.save(graph, tmp_path / f"{name}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), tmp_path / "checkpoint")
    assert_follows(Run(tmp_path), case, 1e-3)


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("case", CASES[:3])
def test_a_module_needs_no_eval_graph(case, is_ours, tmp_path):
    folder = tmp_path if is_ours else FIXTURES / case
    generate(tmp_path, FIXTURES / case / "model.onnx", requires_grad=expected(case)["requires_grad"])
    module = api.Module(folder / "training_model.onnx", api.CheckpointState.load_checkpoint(folder / "checkpoint"))
    assert loss_of(module(*batch_of(case))) == pytest.approx(expected(case)["losses"][0], rel=1e-3)


def test_a_run_resumes_from_their_checkpoint_and_from_ours(tmp_path):
    resume = expected("mlp_resume")["resume"]
    batch = batch_of("mlp_resume")
    theirs = Run(FIXTURES / "mlp_resume", resume["checkpoint"])
    assert dict(iter(theirs.state.properties)) == resume["properties"]
    assert theirs.losses(batch, 2) == pytest.approx(resume["losses"], rel=1e-4)

    folder = shutil.copytree(FIXTURES / "mlp_resume", tmp_path / "run")
    first = Run(folder)
    first.losses(batch, 3)
    first.state.properties["best"] = first.module.eval()(*batch)[0]
    api.CheckpointState.save_checkpoint(first.state, folder / "saved", include_optimizer_state=True)
    second = Run(folder, "saved")
    assert second.state.properties["best"] == pytest.approx(resume["losses"][0], rel=1e-4)
    assert second.losses(batch, 2) == pytest.approx(resume["losses"], rel=1e-4)


def test_gradients_add_up_until_a_reset():
    run = Run(MLP)
    batch = batch_of("mlp_float")
    weight = run.state.parameters["fc2.weight"]
    run.module(*batch)
    once = weight.grad.copy()
    assert np.abs(once).max() > 0
    run.module(*batch)
    run.module.lazy_reset_grad()
    np.testing.assert_allclose(weight.grad, 2 * once, rtol=1e-5)
    run.module(*batch)
    np.testing.assert_allclose(weight.grad, once, rtol=1e-5)


def test_parameters_and_gradients_can_be_written_in_place(tmp_path):
    generate(tmp_path, optimizer=artifacts.OptimType.SGD)
    run = Run(tmp_path)
    batch = batch_of("mlp_float")
    run.state.parameters["fc2.weight"].data[:] = 0
    run.state.parameters["fc2.bias"] = np.zeros(4, np.float32)
    assert run.module(*batch) == pytest.approx(np.log(4))
    run.state.parameters["fc2.bias"].grad[:] = 100
    run.optimizer.step()
    np.testing.assert_allclose(run.state.parameters["fc2.bias"].data, -1, rtol=1e-6)


def test_arrays_that_are_held_follow_the_steps():
    run = Run(MLP)
    bias = run.state.parameters["fc2.bias"]
    data, grad = bias.data[:2], bias.grad
    losses = []
    for _ in range(3):
        losses.append(loss_of(run.module(*batch_of("mlp_float"))))
        data -= grad[:2]
        run.module.lazy_reset_grad()
    assert losses[0] > losses[1] > losses[2]


def test_the_rate_belongs_to_the_state_and_the_reset_to_the_module():
    run = Run(MLP)
    other = api.Module(MLP / "training_model.onnx", run.state)
    assert api.Optimizer(MLP / "optimizer_model.onnx", other).get_learning_rate() == 0.01
    run.module(*batch_of("mlp_float"))
    once = run.state.parameters["fc2.bias"].grad.copy()
    other(*batch_of("mlp_float"))
    np.testing.assert_allclose(run.state.parameters["fc2.bias"].grad, once, rtol=1e-5)


@pytest.mark.parametrize("reduce", [onnxblock.blocks.ReduceSum(), onnxblock.blocks.Abs()])
def test_a_loss_with_axes_trains_by_its_sum_also_with_dropout_and_odd_names(reduce, tmp_path):
    class Loss(onnxblock.Block):
        def build(self, output):
            return reduce(onnxblock.blocks.Abs()(output))

    nodes = [
        onnx.helper.make_node("Mul", ["x", "w*"], ["p"]),
        onnx.helper.make_node("Mul", ["p", "w1"], ["q"]),
        onnx.helper.make_node("Dropout", ["q", "ratio", "is_on"], ["y"]),
    ]
    constants = {"w*": WEIGHTS, "w1": np.ones(4, np.float32), "ratio": np.float32(0.5), "is_on": np.array(True)}
    model = float_model("net", nodes, {"x": ["N", 4]}, {"y": ["N", 4]}, constants)
    generate(tmp_path, model, loss=Loss(), requires_grad=["w*"], frozen_params=["w1"])
    run = Run(tmp_path)
    loss = run.module(np.ones((3, 4), np.float32))
    assert loss.ndim == 2 and loss.sum() == 30
    assert run.state.parameters["w*"].grad.tolist() == [3] * 4
    run.optimizer.step()
    assert run.state.parameters["w1"].data.tolist() == [1] * 4
    run.module.export_model_for_inferencing(tmp_path / "loss.onnx", run.module.output_names())
    assert logits_in_onnxruntime(tmp_path / "loss.onnx", np.ones((3, 4), np.float32)).sum() == pytest.approx(29.88)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_nominal_checkpoint_takes_its_values_from_a_buffer(is_ours, tmp_path):
    generate(tmp_path, nominal_checkpoint=True)
    nominal = Run(tmp_path if is_ours else MLP, "nominal_checkpoint")
    with pytest.raises(onnx_qat.Error, match="nominal"):
        nominal.module(*batch_of("mlp_float"))
    buffer = Run(MLP).module.get_contiguous_parameters()
    assert buffer.numpy().shape == (nominal.module.get_parameters_size(),) == (256,)
    nominal.module.copy_buffer_to_parameters(onnxruntime.OrtValue.ortvalue_from_numpy(buffer.numpy()), False)
    assert_follows(nominal, "mlp_float", 1e-3)


@pytest.mark.parametrize("case", CASES[:3])
def test_an_export_computes_the_eval_loss_in_onnxruntime(case, tmp_path):
    run = Run(FIXTURES / case)
    x, labels = batch_of(case)
    run.losses([x, labels])
    output = onnx.load(FIXTURES / case / "model.onnx").graph.output[0].name
    run.module.export_model_for_inferencing(tmp_path / "trained.onnx", [output])
    loss = cross_entropy(logits_in_onnxruntime(tmp_path / "trained.onnx", x), labels).mean()
    assert loss == pytest.approx(expected(case)["eval_loss_after"], rel=5e-3)


def test_frozen_parameters_stay_and_other_outputs_follow_the_loss(tmp_path):
    model = onnx.load(MLP / "model.onnx")
    output = model.graph.output[0].name
    generate(tmp_path, requires_grad=["fc2.bias"], frozen_params=["fc1.weight"], additional_output_names=[output])
    run = Run(tmp_path)
    x, labels = batch_of("mlp_float")
    assert {name: own.requires_grad for name, own in run.state.parameters} == {"fc2.bias": True, "fc1.weight": False}
    assert run.state.parameters["fc1.weight"].grad is None
    assert run.module.output_names()[1:] == [output]
    _, logits = run.module(x, labels)
    np.testing.assert_allclose(logits, logits_in_onnxruntime(MLP / "model.onnx", x), atol=1e-5)
    run.optimizer.step()
    run.state.parameters["fc1.weight"] = np.zeros((12, 16), np.float32)
    assert np.ptp(run.module(x, labels)[1], axis=0).max() == 0

    api.CheckpointState.save_checkpoint(run.state, tmp_path / "saved")
    onnxblock.load_checkpoint_to_model(tmp_path / "saved", model)
    onnx.save(model, tmp_path / "loaded.onnx")
    np.testing.assert_allclose(run.module(x, labels)[1], logits_in_onnxruntime(tmp_path / "loaded.onnx", x), atol=1e-5)


class Mixed(onnxblock.Block):
    def build(self, output):
        blocks = onnxblock.blocks
        clipped = blocks.Clip(clip_max=0.2)(output)
        absolute = blocks.Mul()(onnxblock.loss.L1Loss()(clipped), blocks.Constant(0.5)())
        return blocks.Add()(absolute, onnxblock.loss.MSELoss("sum")(output))


WEIGHTS = np.array([1, 2, 3, 4], np.float32)
LOSSES = {
    "squared": (artifacts.LossType.MSELoss, lambda y, t: ((y - t) ** 2).mean()),
    "absolute": (artifacts.LossType.L1Loss, lambda y, t: abs(y - t).mean()),
    "binary": (artifacts.LossType.BCEWithLogitsLoss, lambda y, t: (np.logaddexp(0, y) - t * y).mean()),
    "weighted binary": (
        onnxblock.loss.BCEWithLogitsLoss(weight=WEIGHTS, pos_weight=WEIGHTS),
        lambda y, t: (WEIGHTS * (WEIGHTS * t * np.logaddexp(0, -y) + (1 - t) * np.logaddexp(0, y))).mean(),
    ),
    "weighted classes": (
        onnxblock.loss.CrossEntropyLoss(weight=WEIGHTS, ignore_index=0),
        lambda y, t: np.average(cross_entropy(y, t), weights=WEIGHTS[t] * (t != 0)),
    ),
    "mixed": (Mixed(), lambda y, t: 0.5 * abs(np.minimum(y, 0.2) - t).mean() + ((y - t) ** 2).sum()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_its_formula_and_falls(name, tmp_path):
    loss, formula = LOSSES[name]
    generate(tmp_path, loss=loss)
    x, labels = batch_of("mlp_float")
    wanted = labels if name == "weighted classes" else np.eye(4, dtype=np.float32)[labels]
    losses = Run(tmp_path).losses([x, wanted])
    assert losses[0] == pytest.approx(formula(logits_in_onnxruntime(MLP / "model.onnx", x), wanted), rel=1e-4)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_a_forward_block_gives_a_model_with_its_outputs(tmp_path):
    class Head(onnxblock.ForwardBlock):
        def build(self, output):
            return onnxblock.blocks.Sigmoid()(onnxblock.blocks.Linear(4, 2)(output))

    head = Head()
    model = onnx.load(MLP / "model.onnx")
    with onnxblock.base(model):
        head(model.graph.output[0].name)
    onnx.save(head.to_model_proto(), tmp_path / "head.onnx")
    weight, bias = map(onnx.numpy_helper.to_array, head.to_model_proto().graph.initializer[-2:])
    x, _ = batch_of("mlp_float")
    wanted = 1 / (1 + np.exp(-(logits_in_onnxruntime(MLP / "model.onnx", x) @ weight + bias)))
    np.testing.assert_allclose(logits_in_onnxruntime(tmp_path / "head.onnx", x), wanted, atol=1e-5)


@pytest.mark.parametrize("counts", [(2, 6), (6, 2)])
def test_the_scheduler_warms_up_and_decays(counts):
    run = Run(MLP)
    scheduler = api.LinearLRScheduler(run.optimizer, *counts, 0.1)
    rates = []
    for _ in range(8):
        rates.append(run.optimizer.get_learning_rate())
        run.losses(batch_of("mlp_float"), 1)
        scheduler.step()
    assert rates == pytest.approx([0, 0.05, 0.1, 0.075, 0.05, 0.025, 0, 0])


def test_ort_values_come_back_as_such():
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in batch_of("mlp_float")]
    assert Run(MLP).module(*values)[0].numpy() == pytest.approx(expected("mlp_float")["losses"][0], rel=1e-5)


MISTAKES = {
    "takes the 2 arrays": lambda run, x, labels, _: run.module(x),
    r"\[8, 3\]|\[\d+, 3\]": lambda run, x, labels, _: run.module(x[:, :3], labels),
    "is 7|label 7": lambda run, x, labels, _: run.module(x, 0 * labels + 7),
    "holds <U": lambda run, x, labels, _: run.module(x, "seven"),
    "no parameter 'fc9'": lambda run, *_: run.state.parameters["fc9"],
    "no property 'epoch'": lambda run, *_: run.state.properties["epoch"],
    r"'fc2.bias' has the shape \[4\]": lambda run, x, *_: run.state.parameters.__setitem__("fc2.bias", x),
    "the buffer has 3 values": lambda run, *_: run.module.copy_buffer_to_parameters(np.zeros(3)),
    "is nan": lambda run, *_: run.optimizer.set_learning_rate(float("nan")),
    "'nothing'": lambda run, x, labels, folder: run.module.export_model_for_inferencing(folder / "a", ["nothing"]),
    "names 'fc9'": lambda run, x, labels, folder: generate(folder, requires_grad=["fc9"]),
    "in both": lambda run, x, labels, folder: generate(folder, requires_grad=["fc2.bias"], frozen_params=["fc2.bias"]),
    "batch.npz": lambda *_: api.CheckpointState.load_checkpoint(MLP / "batch.npz"),
    "eval_model.onnx": lambda run, *_: api.Module(MLP / "eval_model.onnx", run.state),
    "conv.weight": lambda run, *_: api.Module(FIXTURES / "cnn_qdq/training_model.onnx", run.state),
    "within `with": lambda *_: onnxblock.loss.MSELoss()("y"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(message, tmp_path):
    run = Run(MLP)
    with pytest.raises(onnx_qat.Error, match=message):
        MISTAKES[message](run, *batch_of("mlp_float"), tmp_path)
    assert not list(tmp_path.iterdir())
    assert_follows(run, "mlp_float", 1e-3)
