"""The cost of decoding one token, counted on the meta device."""

import functools

import peft
import pytest
import torch
import transformers

import fused_peft as fp
from benchmarks.counting import Workload, count_step
from tests.tiny_models import build_tiny_llama

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "peft": lambda model: peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS)),
    "lora": lambda model: fp.adapt(model, fp.LoRAConfig(rank=16, alpha=32, target_modules=TARGETS)),
    "orflex": lambda model: fp.adapt(model, fp.ORFLEXConfig()),
    "srsa": lambda model: fp.adapt(model, fp.SRSAConfig()),
}
WIDTHS = {"7B": (4096, 14336), "SmolVLM": (576, 1536)}


@functools.cache
def count_token(adapter, widths, in_generate):
    """Return the bytes moved for one token, and the number of folds."""
    hidden_size, intermediate_size = WIDTHS[widths]
    config = transformers.LlamaConfig(
        hidden_size=hidden_size, intermediate_size=intermediate_size, num_attention_heads=hidden_size // 64,
        num_hidden_layers=2, vocab_size=1000, image_token_id=999, eos_token_id=None,
    )  # fmt: skip
    with torch.device("meta"):
        model = ADAPTERS[adapter](transformers.LlamaForCausalLM(config).bfloat16()).eval()

    def count(run):
        input_ids = torch.ones(1, 1, dtype=torch.long, device="meta")
        counts = count_step(Workload(model, torch.no_grad()(run), input_ids, None), count_calls=False)
        return torch.tensor([counts.moved_bytes, sum("fold" in launch.name for launch in counts.launches)])

    if not in_generate:
        return count(lambda model, ids: model(input_ids=ids))
    short, long = (count(lambda model, ids, n=n: model.generate(input_ids=ids, max_new_tokens=n)) for n in (2, 3))
    return long - short


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(("adapter", "in_generate"), [("lora", False), ("lora", True), ("orflex", True)])
def test_token_moves_at_most_the_bytes_of_peft(adapter, in_generate, widths):
    assert count_token(adapter, widths, in_generate)[0] <= count_token("peft", widths, in_generate)[0]


@pytest.mark.parametrize("in_generate", [False, True])
def test_narrow_srsa_does_not_fold_for_each_token(in_generate):
    assert count_token("srsa", "SmolVLM", in_generate)[1] == 0


@pytest.mark.parametrize("config", [fp.SRSAConfig(), fp.LoRAConfig(target_modules=TARGETS)], ids=["srsa", "lora"])
def test_compiled_decoding_step_neither_folds_nor_casts_factors(config):
    from torch._dynamo.backends.common import aot_autograd

    model, input_ids = (
        fp.adapt(build_tiny_llama(num_hidden_layers=1), config).eval(),
        torch.ones(2, 1, dtype=torch.long),
    )
    fp.verify.randomize_adapters(model)
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph.forward)
    torch.compiler.reset()
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend=backend)(input_ids, use_cache=False).logits
        with fp.backend("reference"):
            torch.testing.assert_close(logits, model(input_ids).logits, rtol=1e-4, atol=1e-4)
    graphs[0].graph.eliminate_dead_code()  # as Inductor does
    operators = {str(node.target) for node in graphs[0].graph.nodes}
    assert {name for name in operators if name.startswith("fused_peft.")} == {"fused_peft.srsa_direct.default"}
    assert "aten.split_with_sizes.default" not in operators
