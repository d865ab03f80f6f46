"""One of the two ranks of test_distributed.py: ``python -m tests.compat.distributed_worker DIRECTORY CHECK...``.

Each rank computes the single-process result itself, and writes any tracebacks to ``DIRECTORY/RANK.json``.
"""

import contextlib
import datetime
import functools
import gc
import itertools
import json
import os
import sys
import traceback
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.compat.distributed import gather_to_cpu
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.state.named_tensors import get_adapter_layers
from fused_peft.models.token_rows import add_token_rows
from tests.helpers import record_group_sizes
from tests.layers.decoder_variants import build_decoder_batch, build_lora_decoder, use_wide_layer_paths
from tests.stack_helpers import (
    assert_identical,
    build_base_model,
    build_batch,
    build_config,
    build_trained_model,
    compute_logits,
    get_trainable_parameters,
    perturb_trainable,
)
from tests.tiny_models import TINY_ORFLEX, VISION_CONFIG, build_llava_batch, build_tiny_llava

RANK, RANKS = int(os.environ["RANK"]), range(2)


def compute_loss(model, inputs):
    return compute_logits(model, inputs).float().square().mean()


def build_batches(method, rank):
    """Return two batches. Those of rank 1 have no image."""
    return [build_batch(method, 2 * rank + index, images=rank == 0) for index in range(2)]


def cast_to_bf16(inputs):
    return {name: value.bfloat16() if value.is_floating_point() else value for name, value in inputs.items()}


def get_text_only_options(method):
    """LLaVA's projector gets no gradient from text, which DDP's defaults forbid with or without an adapter."""
    return {} if method == "srsa" else {"modules_to_save": ["model.language_model.norm"]}


def gather_gradients(model):
    return [
        gather_to_cpu(torch.zeros_like(p) if p.grad is None else p.grad)
        for p in get_trainable_parameters(model).values()
    ]


def gather_parameters(model):
    return [gather_to_cpu(parameter) for parameter in get_trainable_parameters(model).values()]


def assert_gradients_match(model, reference_model, tolerance):
    """Bound each gradient's error relative to its own norm, so that small gradients are checked too."""
    for actual, expected in zip(gather_gradients(model), gather_gradients(reference_model), strict=True):
        error, norm = (actual - expected).norm(), expected.norm()
        assert error <= tolerance * norm, (error, norm)


def assert_training_matches(parallel, reference_model, get_rank_inputs, tolerance=1e-4):
    """Two steps, each of two forwards and one backward. The single-process model uses the reference backend."""
    optimizers = [
        torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.01) for model in (parallel, reference_model)
    ]
    for _ in range(2):
        sum(compute_loss(parallel, inputs) for inputs in get_rank_inputs(RANK)).backward()
        for rank in RANKS:
            with fp.backend("reference"):
                (sum(compute_loss(reference_model, inputs) for inputs in get_rank_inputs(rank)) / len(RANKS)).backward()
        assert_gradients_match(parallel, reference_model, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_saves(model, method, directory):
    fp.save_adapter(model, directory)
    dist.barrier()
    assert_identical(gather_parameters(fp.load_adapter(build_base_model(method), directory)), gather_parameters(model))


def assert_refuses_new_parameters(models, method, directory, engine):
    for name, options in (("layers", {"rank": 2, **get_text_only_options(method)}), ("head", {"modules_to_save": []})):
        fp.save_adapter(build_trained_model(method, **options), directory / name)
        for model in models:
            with pytest.raises(ValueError, match=f"{engine} was set up"):
                fp.load_adapter(model, directory / name)


@contextlib.contextmanager
def expect_preparation(method, grouped):
    """Assert that operands are prepared inside the context: in groups if `grouped`, otherwise for single layers.

    Under DDP a layer joins a group only from its second call on, so the leading single layers are not counted.
    """
    with pytest.MonkeyPatch.context() as patch:
        sizes = record_group_sizes(patch, AdapterLinear.methods[method])
        yield
    sizes = list(itertools.dropwhile(lambda size: grouped and size == 1, sizes))
    assert sizes and (min(sizes) > 1 if grouped else max(sizes) == 1), sizes


def check_ddp(method, directory):
    reference_model, model = (build_trained_model(method, **get_text_only_options(method)) for _ in range(2))
    parallel = DistributedDataParallel(model)
    with expect_preparation(method, grouped=True):
        assert_training_matches(parallel, reference_model, lambda rank: build_batches(method, rank))
    assert_saves(torch.compile(parallel, backend="eager"), method, directory / "trained")
    assert_refuses_new_parameters([parallel, model], method, directory, "DistributedDataParallel")
    fp.save_adapter(perturb_trainable(reference_model), directory / "other")
    assert_training_matches(
        fp.load_adapter(parallel, directory / "other"), reference_model, lambda rank: build_batches(method, rank)
    )


def check_ddp_unused_layer(method, directory):
    """SigLIP's classifier discards the output of its pooling block."""
    from transformers import SiglipConfig, SiglipForImageClassification

    def build(plan=None):
        torch.manual_seed(0)
        siglip = SiglipForImageClassification(SiglipConfig(vision_config=VISION_CONFIG))
        for layer in get_adapter_layers(perturb_trainable(fp.adapt(siglip, fp.SRSAConfig()))).values():
            layer.plan = plan
        return siglip.train()

    def get_rank_inputs(rank):
        return [{"pixel_values": build_batches(method, rank)[0]["x"]}]

    assert any("head" in name for name in get_adapter_layers(build()))
    with expect_preparation(method, grouped=True):
        assert_training_matches(DistributedDataParallel(build()), build(), get_rank_inputs)
    assert_training_matches(DistributedDataParallel(build("direct")), build(), get_rank_inputs)
    for reentrant in (False, True):
        model = build()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_training_matches(DistributedDataParallel(model), build(), get_rank_inputs)


def shard_model(model, **options):
    mesh = init_device_mesh("cpu", (len(RANKS),))
    blocks = model.blocks if hasattr(model, "blocks") else model.get_decoder().layers
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_fsdp2(method, directory):
    reference_model, model = (build_trained_model(method, **get_text_only_options(method)) for _ in range(2))
    with expect_preparation(method, grouped=False):
        assert_training_matches(shard_model(model), reference_model, lambda rank: build_batches(method, rank))
    inputs = build_batch(method)
    output = compute_loss(model, inputs)
    with fp.disabled(model), torch.no_grad():
        assert_close(compute_logits(model, inputs), compute_logits(build_base_model(method), inputs))
    output.backward()
    compute_loss(reference_model, inputs).backward()
    assert_gradients_match(model, reference_model, 1e-4)
    model.zero_grad(), reference_model.zero_grad()

    assert_saves(model, method, directory / "trained")
    assert_refuses_new_parameters([model], method, directory, "FSDP2")
    with torch.no_grad():
        compute_logits(model, inputs)  # leaves gathered copies in the root module
    fp.save_adapter(perturb_trainable(reference_model), directory / "other")
    assert_training_matches(
        fp.load_adapter(model, directory / "other"), reference_model, lambda rank: build_batches(method, rank)
    )
    with pytest.raises(ValueError, match="add the adapter first"):
        fp.adapt(shard_model(build_base_model(method)), build_config(method))


def check_decoder(base, directory):
    """The shared q/k/v pass and the fused MLP, with input dropout and checkpointing."""
    # DDP cannot broadcast torchao's int8 weights, and FSDP2 cannot shard integer weights.
    replicate_model = functools.partial(DistributedDataParallel, init_sync=base != "int8")
    for wrap in (replicate_model,) if base in ("nf4", "int8") else (replicate_model, shard_model):
        reference_model, model = (build_lora_decoder(base, dropout=0.3) for _ in range(2))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with use_wide_layer_paths():
            assert_training_matches(wrap(model), reference_model, lambda rank: [build_decoder_batch(rank)])


def check_fsdp2_bf16(method, directory):
    def build():
        return perturb_trainable(
            fp.adapt(build_base_model(method).bfloat16(), build_config(method, modules_to_save=[]))
        )

    def get_rank_inputs(rank):
        return [cast_to_bf16(build_batches(method, rank)[0])]

    model = shard_model(build())
    assert_training_matches(model, build(), get_rank_inputs, tolerance=0.1)  # both sides round to bf16
    assert {weight.dtype for weight in gather_parameters(model)} == {torch.float32}

    # Here the gathered copies are bf16, and saving them would round the adapter.
    model = shard_model(build_trained_model(method), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    with torch.no_grad():
        compute_logits(model, get_rank_inputs(0)[0])
    fp.save_adapter(model, directory)
    assert_identical(
        gather_parameters(fp.load_adapter(build_base_model(method), directory)),
        gather_parameters(build_trained_model(method)),
    )


def check_fsdp2_parent_reads_weight(method, directory):
    from timm.models.beit import Beit

    def build():
        torch.manual_seed(0)
        beit = Beit(img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=2, num_classes=5, head_init_scale=50)
        return perturb_trainable(fp.adapt(beit, fp.SRSAConfig()))

    with expect_preparation(method, grouped=False):
        assert_training_matches(shard_model(build()), build(), lambda rank: build_batches(method, rank))


def check_state_dict(method, directory):
    """Each way of restoring a distributed model loads the same config's values, and refuses another seed."""
    from accelerate.utils import fsdp2_load_full_state_dict
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

    trained = shard_model(perturb_trainable(build_trained_model(method)))
    checkpoint.save(get_model_state_dict(trained), checkpoint_id=directory)
    full = get_model_state_dict(trained, options=StateDictOptions(full_state_dict=True))

    def load_sharded(model):
        checkpoint.load(shards := get_model_state_dict(shard_model(model)), checkpoint_id=directory)
        set_model_state_dict(model, shards)

    def load_broadcast(model):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(shard_model(model), dict(full) if RANK == 0 else {}, options=options)

    def load_with_accelerate(model):
        accelerator = types.SimpleNamespace(is_main_process=RANK == 0, device=torch.device("cpu"))
        fsdp2_load_full_state_dict(accelerator, shard_model(model), full)

    def load_into_ddp(model):
        DistributedDataParallel(model).load_state_dict({f"module.{name}": value for name, value in full.items()})

    for load in (load_sharded, load_broadcast, load_with_accelerate, load_into_ddp):
        load(model := build_trained_model(method))
        assert_identical(gather_parameters(model), gather_parameters(trained))
        with pytest.raises(RuntimeError, match="seed=0 there, and seed=1 here"):
            load(build_trained_model(method, seed=1))


def check_token_rows(method, directory):
    def build_model():
        torch.manual_seed(0)
        model = fp.adapt(build_tiny_llava(tie_word_embeddings=True), build_config(method, modules_to_save=[]))
        return perturb_trainable(add_token_rows(model, [3, 9, 20]))

    for wrap in (DistributedDataParallel, shard_model):
        assert_training_matches(model := wrap(build_model()), build_model(), lambda rank: build_batches(method, rank))
        fp.save_adapter(model, directory / str(RANK))
        assert_identical(
            gather_parameters(fp.load_adapter(build_model(), directory / str(RANK))), gather_parameters(model)
        )


def start_deepspeed(model, stage, **settings):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo suffices, and needs no compiler
    settings |= {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    settings["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10**4}
    optimizer = torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def check_zero2(method, directory):
    reference_model, model = (build_trained_model(method, **get_text_only_options(method)) for _ in range(2))
    engine, optimizer = (
        start_deepspeed(model, 2),
        torch.optim.SGD(get_trainable_parameters(reference_model).values(), lr=0.1),
    )
    for _ in range(2):
        with expect_preparation(method, grouped=True):
            engine.backward(compute_loss(engine, build_batches(method, RANK)[0]))
        engine.step()
        (sum(compute_loss(reference_model, build_batches(method, rank)[0]) for rank in RANKS) / len(RANKS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(gather_parameters(model), gather_parameters(reference_model), rtol=1e-4, atol=1e-5)
        assert_saves(engine, method, directory / "trained")
        fp.save_adapter(perturb_trainable(reference_model), directory / "other")
        dist.barrier()
        fp.load_adapter(engine, directory / "other")
    assert_refuses_new_parameters([engine, model], method, directory, "DeepSpeedEngine")


def check_zero2_bf16(method, directory):
    """DeepSpeed casts the adapter too, and keeps an fp32 copy for the optimizer."""
    engine = start_deepspeed(build_trained_model(method, **get_text_only_options(method)), 2, bf16={"enabled": True})
    inputs, losses = cast_to_bf16(build_batch(method)), []
    for _ in range(3):
        losses.append(compute_loss(engine, inputs))
        engine.backward(losses[-1])
        engine.step()
    assert losses[0] > losses[1] > losses[2]
    fp.save_adapter(engine, directory)
    plain = fp.load_adapter(build_base_model(method), directory)
    for parameter in plain.parameters():  # DeepSpeed leaves the rotary frequencies, a buffer, in fp32
        parameter.data = parameter.data.bfloat16()
    assert_close(compute_logits(plain, inputs), compute_logits(engine, inputs))


def check_zero3(method, directory):
    engine = start_deepspeed(build_trained_model(method), 3)
    for action in (lambda: compute_logits(engine, build_batch(method)), lambda: fp.save_adapter(engine, directory)):
        with pytest.raises(ValueError, match="ZeRO-3, which is not supported"):
            action()

    import deepspeed

    with deepspeed.zero.Init(dtype=torch.float32):
        model = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises(ValueError, match="ZeRO-3, which is not supported"):
        fp.adapt(model, build_config(method, target_modules=["0"], modules_to_save=[]))


def check_trainer(method, directory):
    from transformers import TrainingArguments

    from fused_peft.trainer import AdapterTrainer

    def train_model(name, **train_options):
        torch.manual_seed(0)
        model, inputs = fp.adapt(build_tiny_llava(), build_config(method)), build_llava_batch(8)
        examples = [{key: value[row] for key, value in inputs.items()} for row in range(8)]
        steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        arguments = TrainingArguments(str(directory / name), use_cpu=True, ddp_backend="gloo", report_to=[], **steps)
        assert arguments.world_size == len(RANKS)
        AdapterTrainer(model, arguments, train_dataset=examples).train(**train_options)
        dist.barrier()
        return gather_parameters(model)

    uninterrupted = train_model("uninterrupted")
    assert_close(
        train_model("resumed", resume_from_checkpoint=str(directory / "uninterrupted/checkpoint-1")), uninterrupted
    )
    torch.manual_seed(0)
    assert_identical(
        gather_parameters(fp.load_adapter(build_tiny_llava(), directory / "uninterrupted/checkpoint-2")), uninterrupted
    )


def check_accelerate(method, directory):
    from accelerate import Accelerator

    def build():
        torch.manual_seed(0)
        options = {"target_modules": ["0"], "modules_to_save": ["2"]}
        config = fp.SRSAConfig(**options) if method == "srsa" else fp.ORFLEXConfig(**TINY_ORFLEX, **options)
        return perturb_trainable(fp.adapt(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), config))

    model, reference_model, x = Accelerator(cpu=True).prepare(build()), build(), torch.randn(len(RANKS), 6, 16)
    assert isinstance(model, DistributedDataParallel)
    with fp.image_mask(torch.arange(6) < 3):
        assert_training_matches(model, reference_model, lambda rank: [{"input": x[rank]}])


def main(directory, *checks):
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    errors = {}
    for check in checks:
        gc.freeze()  # DeepSpeed calls gc.collect repeatedly, which is slow with many modules imported
        function, method = check.split("-")
        try:
            globals()[f"check_{function}"](method, Path(directory, check))
            errors[check] = ""
        except (Exception, pytest.fail.Exception):
            errors[check] = traceback.format_exc()
        Path(directory, f"{RANK}.json").write_text(json.dumps(errors))
        dist.barrier()
    # gloo's threads can abort an interpreter that exits while FSDP2 still holds the group.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
