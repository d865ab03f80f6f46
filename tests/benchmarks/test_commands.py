"""The benchmark commands run, keep partial results, and report what failed."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import decoder, gpu, report, speed
from benchmarks.cases import Layer
from benchmarks.device import measure_device_time, measure_operator_times


@pytest.fixture
def toy_arguments(tmp_path, monkeypatch):
    monkeypatch.setitem(speed.BUDGET_SECONDS, "cpu", 0)
    return ["--toy", "--device", "cpu", "--precision", "fp32", "--output", str(tmp_path)]


def test_commands_write_json_tables_and_plot(tmp_path, toy_arguments, capsys):
    assert command.main(["steps", "cost", "one-off", "--only", "MLP", *toy_arguments]) == 0
    steps = json.loads((tmp_path / "steps.json").read_text())
    assert steps["machine"]["torch"]
    assert [set(row) for row in steps["rows"].values()] == [{"frozen", "paper", "LoRA", "ours"}]
    capsys.readouterr()
    report.main([str(tmp_path), "--plot", str(tmp_path / "speed.png")])
    output = capsys.readouterr().out
    assert "speed over LoRA" in output and "counted for a GPU, not timed" in output and "estimated ms" in output
    assert "load_adapter ms" in output and (tmp_path / "speed.png").stat().st_size


def test_missing_contender_is_left_out_and_failing_one_is_reported(tmp_path, toy_arguments, monkeypatch, capsys):
    def run_decoder(*contenders):
        status = command.main(["decoder", "--only", "dropout", "--contenders", *contenders, *toy_arguments])
        return status, [list(row) for row in json.loads((tmp_path / "decoder.json").read_text())["rows"].values()]

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *args: name != "liger_kernel" and find_spec(name, *args)
    )
    assert run_decoder("frozen", "our-lora", decoder.FLOOR, "unsloth-lora+liger") == (0, [["frozen", "our-lora"]])
    monkeypatch.setattr("fused_peft.models.patching.gated_mlp_forward.run_gated_mlp", lambda *_: 1 / 0)
    assert run_decoder("frozen", "our-lora") == (1, [["frozen"]])
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_profiles_list_kernels_and_operators(device, backend):
    if backend == "torch":
        measure, expected_prefix, metric = measure_operator_times, "frozen: aten::addmm", "launches"
    else:
        measure, expected_prefix, metric = measure_device_time, "ours: fold_kernel", "roofline ms"
    row = measure(Layer("SRSA", 32, 32, 512), [expected_prefix.partition(":")[0]], device, torch.float16)
    assert any(name.startswith(expected_prefix) and metrics.get(metric, 0) > 0 for name, metrics in row.items())


def test_stage_that_fails_or_hangs_is_reported_and_stopped(tmp_path):
    def make_stage(name, program, **options):
        return gpu.Stage(name, [sys.executable, "-S", "-c", program], **options)

    finite = [make_stage("zero", "pass"), make_stage("three", "raise SystemExit(3)"), gpu.Stage("absent", ["no-tool"])]
    assert dict(gpu.run_stages(finite, 60, tmp_path)) == {
        "zero": "passed",
        "three": "failed: exit status 3",
        "absent": "failed: no-tool is not on PATH",
    }
    sleep = "import time; time.sleep(600)"
    hanging = [make_stage("check", sleep), make_stage("benchmark", sleep, allows_timeout=True)]
    assert dict(gpu.run_stages(hanging, 0.1, tmp_path)) == {"check": "failed: timeout", "benchmark": "incomplete"}


def test_selected_stage_runs_after_its_warm_ups_and_each_matches_a_case(tmp_path):
    phases = gpu.plan_phases(tmp_path, tmp_path, rehearse=False)
    warm_ups, timed = gpu.select_stages(phases, ["decoder"], rehearse=False)
    assert [stage.name for stage in timed.stages] == ["decoder"] and len(warm_ups.stages) == 9
    for stage in warm_ups.stages:
        options = command._make_parser().parse_args(stage.command[4:])
        assert options.warm_up and sum(bool(options.only.search(str(case))) for case in decoder.STEPS) == 1
    with pytest.raises(ValueError, match="no stage is named decodr"):
        gpu.select_stages(phases, ["decodr"], rehearse=False)


def test_traceback_is_logged_before_pytest_is_killed(tmp_path):
    (tmp_path / "test_sample.py").write_text("import os\ndef test_a(): 1 / 0\ndef test_b(): os._exit(1)\n")
    environment = os.environ | {"PYTHONPATH": str(Path(gpu.__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest_command = [sys.executable, "-m", "pytest", "-p", "benchmarks.pytest_failures"]
    result = subprocess.run(pytest_command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "FAILED test_sample.py::test_a" in result.stdout and "ZeroDivisionError" in result.stdout
