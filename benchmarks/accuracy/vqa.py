"""A vision-language model's test accuracy before training, with ORFLEX, and with peft's LoRA."""

import statistics
from functools import partial

from torch import nn

from benchmarks.accuracy.methods import Method, count_parameters
from benchmarks.accuracy.results import Record, Results
from fused_peft.recipes import reports, vqa
from fused_peft.recipes.examples import Splits
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.settings import Settings
from fused_peft.recipes.training import Trainer


def compare_methods(results: Results, splits: Splits, runtime: Runtime) -> None:
    settings = Settings(**results.setup["settings"])
    base, task = vqa.load_model_and_task(settings, runtime)
    task.validate_examples(splits.train + splits.test)

    def score_model(model: nn.Module) -> Record:
        return {"accuracy": round(reports.compute_accuracy(task.score_examples(model, splits.test, runtime)), 5)}

    def train_and_score(method: Method) -> Record:
        model = method.build_model(base, settings.seed)
        losses = Trainer(model, task, splits.train, settings, runtime).train()
        loss = round(statistics.mean(losses[-10:]), 4)
        return {"label": method.label, "last_steps_loss": loss, **count_parameters(model), **score_model(model)}

    untrained = {"label": "Before training", "adapter_parameters": 0}
    results.measure_if_missing(lambda: untrained | score_model(base), method="base")
    orflex = Method("ORFLEX", "ORFLEXConfig", results.setup["adapter"])
    lora = Method("peft's LoRA, ORFLEX's parameter count", "LoraConfig", match_parameters_of=orflex)
    for name, method in {"orflex": orflex, "lora": lora}.items():
        results.measure_if_missing(partial(train_and_score, method), method=name)
