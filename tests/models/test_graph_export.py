"""torch.export and ONNX accept an adapted model without merging."""

import pytest
import torch

import fused_peft as fp
from tests.stack_helpers import METHODS, build_config, compute_logits, perturb_trainable
from tests.tiny_models import build_llava_batch, build_tiny_llava, build_tiny_vit


class LogitsWrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return compute_logits(self.model, inputs)


def build_inputs(method, batch_size):
    if method == "srsa":
        return {"x": torch.randn(batch_size, 3, 16, 16)}
    # The placeholders are routed as image tokens. With pixel_values, LLaVA's own code would fix the batch size.
    return {"input_ids": build_llava_batch(batch_size)["input_ids"]}


def export_model(exporter, method, **options):
    base = build_tiny_vit(depth=1) if method == "srsa" else build_tiny_llava(num_hidden_layers=1)
    model, example = (
        LogitsWrapper(perturb_trainable(fp.adapt(base, build_config(method, reflections=2)))).eval(),
        build_inputs(method, 3),
    )
    shapes = ({name: {0: torch.export.Dim.DYNAMIC} for name in example},)
    return model, exporter(model, (), kwargs={"inputs": example}, dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("method", METHODS)
def test_torch_export_gives_plain_operators_and_a_dynamic_batch(method):
    model, program = export_model(torch.export.export, method)
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    namespaces = {getattr(node.target, "namespace", None) for graph in graphs for node in graph.nodes}
    assert "aten" in namespaces and namespaces <= {"aten", "higher_order", None}
    for batch_size in (2, 70):
        inputs = build_inputs(method, batch_size)
        torch.testing.assert_close(program.module()(inputs=inputs), model(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_onnxruntime_gives_the_same_logits_at_any_batch_size(method, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, _ = export_model(torch.onnx.export, method, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    for batch_size in (1, 70):
        inputs = build_inputs(method, batch_size)
        feed = {
            onnx_input.name: value.numpy()
            for onnx_input, value in zip(session.get_inputs(), inputs.values(), strict=True)
        }
        (output,) = session.run(None, feed)
        torch.testing.assert_close(torch.from_numpy(output), model(inputs), rtol=1e-4, atol=1e-4)
