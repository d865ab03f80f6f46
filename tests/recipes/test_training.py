# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
"""The training loop: schedule, data order, image cache and host synchronization."""

import itertools
import types
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import transforms

import fused_peft as fp
from fused_peft.recipes import classify, examples, training
from fused_peft.recipes.settings import Settings
from fused_peft.recipes.training import Trainer
from tests.recipes.fixtures import CPU_RUNTIME, color_dataset, load_adapter_weights, read_class_splits, vit_directory


@pytest.fixture
def settings(vit_directory):
    return Settings(str(vit_directory), epochs=2, lr=0.01, batch_size=4, image_size=32)


@pytest.fixture
def build_trainer(settings, color_dataset):
    def build(runtime=CPU_RUNTIME, **changes):
        torch.manual_seed(0)
        splits, changed = read_class_splits(color_dataset), replace(settings, **changes)
        model, task = classify.load_model_and_task(changed, splits.classes)
        task.preload_examples(splits.train, splits.test, runtime)
        return Trainer(fp.adapt(model, fp.SRSAConfig()), task, splits.train, changed, runtime)

    return build


def mock_step_clock(monkeypatch, trainer, seconds):
    monkeypatch.setattr(training, "time", types.SimpleNamespace(monotonic=lambda: seconds * trainer.completed_steps))


def test_the_learning_rate_warms_up_then_follows_a_cosine(build_trainer):
    trainer, rates = build_trainer(warmup=1 / 3), []
    trainer.train(lambda: rates.append(100 * trainer.optimizer.param_groups[0]["lr"]), interval=1)
    expected = [0.25, 0.5, 0.75, 1, 1, 0.962, 0.854, 0.691, 0.5, 0.309, 0.146, 0.038]
    assert rates == pytest.approx(expected, abs=1e-3)


def test_each_epoch_is_a_new_permutation(settings):
    class Recorder:
        def is_cached(self, examples):
            return True

        def collate(self, examples, random):
            collated.extend(examples)
            return {"x": torch.ones(2, 1)}

        def compute_loss(self, model, batch):
            return model(batch["x"]).mean()

    collated, model = [], nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    Trainer(model, Recorder(), list(range(9)), settings, CPU_RUNTIME).train()
    assert sorted(collated[:9]) == sorted(collated[9:]) == list(range(9)) and collated[:9] != collated[9:]
    assert not model[1].running_mean.any(), "no adapter file could restore these statistics"


def test_preprocessing_matches_torchvision(build_trainer):
    trainer = build_trainer()
    task, sample = trainer.task, trainer.batches.examples[::5]
    resize = transforms.Resize((32, 32), transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose(
        [resize, transforms.ToTensor(), transforms.Normalize(task.input_format.mean, task.input_format.std)]
    )
    expected = torch.stack([transform(example.load_image()) for example in sample])
    assert torch.equal(task.prepare_images(task.collate(sample, None)), expected)


def test_augmented_batches_depend_on_neither_the_cache_nor_loader_processes(build_trainer):
    augmented = build_trainer(augment=True).train()
    assert build_trainer(replace(CPU_RUNTIME, workers=1, cache_gb=0), augment=True).train() == pytest.approx(
        augmented, rel=1e-4
    )
    assert build_trainer().train() != pytest.approx(augmented, rel=1e-4)


@pytest.mark.parametrize(("cached_count", "decode_count"), [(21, 0), (15, 2 * 6), (0, 2 * 21)])
def test_cached_images_are_not_decoded_again(monkeypatch, build_trainer, cached_count, decode_count):
    trainer = build_trainer(replace(CPU_RUNTIME, cache_gb=cached_count * 3 * 32 * 32 / 2**30))
    reads, read_image = [], examples.read_image
    monkeypatch.setattr(examples, "read_image", lambda source: reads.append(source) or read_image(source))
    trainer.train()
    assert len(reads) == decode_count


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_frozen_weights_are_cast_once_and_the_adapter_loads_on_the_fp32_base(tmp_path, build_trainer, precision):
    trainer, cast_pointers = build_trainer(replace(CPU_RUNTIME, precision=precision), epochs=1), set()

    class RecordCasts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and args[0].dtype is torch.float32:
                cast_pointers.add(args[0].data_ptr())
            return operator(*args, **kwargs or {})

    with RecordCasts():
        trainer.train()
    parameters = trainer.model.named_parameters()
    cast = {name: p for name, p in parameters if p.data_ptr() in cast_pointers and p.dtype is torch.float32}
    assert "head.weight" in cast and all(p.requires_grad for name, p in cast.items() if "norm" not in name)
    assert {p.dtype for p in trainer.parameters.values()} == {torch.float32}

    fp.save_adapter(trainer.model, tmp_path)
    assert load_adapter_weights(tmp_path).keys() == trainer.parameters.keys()
    base, task = classify.load_model_and_task(trainer.settings, trainer.task.classes)
    images = task.prepare_images(trainer.batches[0][0])
    with trainer.runtime.autocast():
        expected = trainer.model.eval()(images).float()
    assert (fp.load_adapter(base, tmp_path)(images) - expected).norm() < 0.02 * expected.norm()


def record_host_reads(trainer):
    """Return the steps after which the host read a tensor's values, which synchronizes a GPU."""
    steps = set()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
                steps.add(trainer.completed_steps)
            return operator(*args, **kwargs or {})

    class Conversions(TorchFunctionMode):  # on a CPU these reach no operator
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "numpy", "cpu", "__array__"):
                steps.add(trainer.completed_steps)
            return function(*args, **kwargs or {})

    with Operators(), Conversions():
        trainer.train(trainer.collect_state)
    return steps - {0}  # before the first step, the loader draws its seed on the host


@pytest.mark.parametrize(("precision", "augment"), [("bf16", False), ("fp16", True)])
def test_host_synchronizes_only_at_sync_intervals(monkeypatch, build_trainer, precision, augment):
    trainer = build_trainer(replace(CPU_RUNTIME, precision=precision), augment=augment, dropout=0.1)
    mock_step_clock(monkeypatch, trainer, training.SYNC_INTERVAL_SECONDS / 8)
    assert record_host_reads(trainer) == {1, 9, 12}
    assert len(trainer.losses) == 12


@pytest.mark.parametrize("read", [torch.Tensor.item, bool, torch.Tensor.tolist, torch.nonzero])
def test_host_read_inside_a_step_is_detected(monkeypatch, build_trainer, read):
    trainer = build_trainer(epochs=1)
    mock_step_clock(monkeypatch, trainer, 0)
    trainer.model.register_forward_hook(lambda _model, _images, logits: [read(logits.sum())].clear())
    assert record_host_reads(trainer) == {1, 2, 3, 4, 5, 6}


def test_default_checkpoint_interval_is_elapsed_time(monkeypatch, build_trainer):
    trainer, saved = build_trainer(), []
    mock_step_clock(monkeypatch, trainer, training.CHECKPOINT_SECONDS / 5)
    trainer.train(lambda: saved.append(trainer.completed_steps))
    assert saved == [5, 10]


def test_nan_loss_raises_before_the_next_checkpoint(monkeypatch, build_trainer):
    trainer, saved, calls = build_trainer(), [], itertools.count(1)
    mock_step_clock(monkeypatch, trainer, 0)
    trainer.model.register_forward_hook(lambda _m, _x, logits: logits * torch.nan if next(calls) == 6 else logits)
    with pytest.raises(FloatingPointError, match="at step 6;"):
        trainer.train(lambda: saved.append(trainer.completed_steps), interval=4)
    assert saved == [4]


def test_compiled_step_matches_eager_with_one_graph_per_batch_size(monkeypatch, build_trainer):
    expected, compile, graphs = build_trainer(augment=True).train(), torch.compile, []

    def compile_to_graph(function, mode, dynamic):
        assert mode == "reduce-overhead"
        return compile(
            function, dynamic=dynamic, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )

    monkeypatch.setattr(torch, "compile", compile_to_graph)
    assert build_trainer(replace(CPU_RUNTIME, compile=True), augment=True).train() == pytest.approx(expected, rel=1e-3)
    assert len(graphs) == 2
