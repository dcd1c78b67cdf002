"""The memory plan is true, costs no memory, and makes a run fit its limit."""

import json
import math
import re

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from benchmarks import plan as benchmark
from benchmarks.plan import planned_and_measured, planned_peak, write_rows
from mlx_optim.cli.lora import optimizers
from mlx_optim.cli.lora.memory.limit import Limit, kept_within
from mlx_optim.cli.lora.settings import changed
from mlx_optim.cli.tensors import size_text
from tiny_lm import adapters_of, assert_same_run, flags_for, ours, sums, write_data

on_cpu = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="the bound is the CPU's")
SMALL = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 8, "vocab_size": 1000}
SEVEN_B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
}
FULL = "--fine-tune-type full"
BOTH = "--grad-checkpoint --grad-accumulation-steps 2"


@pytest.fixture(autouse=True)
def _undo_gradient_checkpointing(monkeypatch):
    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@on_cpu
@pytest.mark.parametrize(
    "architecture, is_quantized, flags",
    [
        ("llama", False, "--grad-checkpoint --no-chunked-loss"),
        ("gemma2", False, f"{FULL} --grad-checkpoint --no-skip-nonfinite"),
        slow("qwen2", True, BOTH),
        slow("qwen2", False, f"{FULL} --train-embeddings --grad-accumulation-steps 2"),
        slow("mixtral", False, f"{FULL} {BOTH}"),
    ],
)
def test_the_plan_is_near_the_measured_peak(
    architecture, is_quantized, flags, tmp_path, kernels, uncompiled, without_plots
):
    model = benchmark.write_model(tmp_path / "model", architecture, is_quantized, **SMALL)
    planned, measured = planned_and_measured(model, write_rows(tmp_path / "data", 94, 30), flags)
    assert 0.95 <= planned / measured <= 1.15


@on_cpu
@pytest.mark.slow
def test_so_it_is_for_a_compiled_step(tmp_path, compiled, without_plots):
    model = benchmark.write_model(tmp_path / "model", "llama", **SMALL)
    data = write_rows(tmp_path / "data", 94, 30)
    planned, measured = planned_and_measured(model, data, "--no-chunked-loss")
    assert 0.95 <= planned / measured <= 1.15


@on_cpu
@pytest.mark.slow
def test_a_long_validation_row_sets_the_peak(tmp_path, kernels, uncompiled, without_plots):
    model = benchmark.write_model(tmp_path / "model", "llama", **SMALL)
    planned, measured = planned_and_measured(model, write_rows(tmp_path / "data", 20, 380), "")
    assert 0.95 <= planned / measured <= 1.15


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("mlx_optim.cli.lora.report.find_spec", lambda name: None)


def write_unread_model(folder, **sizes):
    """Its weights are a hole in the file, which takes no room on the disk."""
    model, config = benchmark.new_model("llama", **sizes)
    benchmark.write_config(folder, config)
    header, end = {}, 0
    for name, weight in tree_flatten(model.parameters()):
        offsets = [end, end := end + weight.nbytes]
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


@pytest.mark.slow
def test_a_7b_model_is_planned_without_reading_or_writing(tmp_path, capsys):
    nbytes = write_unread_model(tmp_path / "model", **SEVEN_B)
    words = ["--model", tmp_path / "model", "--data", write_rows(tmp_path / "data", 3000, 10)]
    words += ["--adapter-path", tmp_path / "run", "--batch-size", 1, "--memory-limit", "900GB"]
    mx.reset_peak_memory()
    others = mx.get_active_memory()
    assert ours(*words, "--plan") == 0
    assert mx.get_peak_memory() - others < 20e6
    assert not (tmp_path / "run").exists()
    out = capsys.readouterr().out
    assert re.search(f"Frozen weights +{size_text(nbytes)}\n", out) and nbytes > 14e9
    assert "1 x 2,048 tokens" in out and re.search(r"\nPeak  \d+\.\d\d GB\n$", out)


def test_the_rows_hold_the_run_s_own_sizes(train, home, capsys):
    folder, out = train("run", "--precision", "bfloat16"), capsys.readouterr().out
    rows = dict(
        re.findall(r"^  (\w+(?: \w+)?)  +(.*)", out[: out.index("Iteration")], re.MULTILINE)
    )
    trained = sum(x.nbytes for x in adapters_of(folder).values())
    frozen = sum(x.nbytes for x in mx.load(str(home / "model/model.safetensors")).values())
    assert list(rows)[3:] == ["Gradients", "Activations", "Logits"]
    assert rows["Frozen weights"] == size_text(frozen)
    assert rows["Trained weights"] == size_text(trained) == "14.34 kB"


@pytest.fixture
def plan(home, tmp_path, capsys):
    """`plan(*flags)` gives what `--plan` prints for the tiny model."""

    def run(*flags):
        capsys.readouterr()
        assert ours(*flags_for(home), "--adapter-path", tmp_path / "run", "--plan", *flags) == 0
        return capsys.readouterr().out

    return run


def test_the_longest_example_counts_wherever_it_is(plan, tmp_path):
    rows = [*sums(range(1500)), {"prompt": "x" * 70, "completion": "y"}]
    data = write_data(tmp_path / "data", train=rows)
    assert "2 x 97 tokens" in plan("--data", data)
    assert "2 x 50 tokens" in plan("--data", data, "--max-seq-length", 50)


def test_the_plan_says_what_it_cannot_predict(plan, monkeypatch):
    assert "leaves out the temporary arrays of SOAP" in plan("--optimizer", "soap")
    call = llama.MLP.__call__  # a model that branches on its values has no graph to trace
    monkeypatch.setattr(llama.MLP, "__call__", lambda self, x: call(self, x if x.any() else -x))
    assert "activations and logits cannot be predicted" in plan("--no-chunked-loss")


def test_planning_leaves_mlx_and_the_model_s_class_alone(plan):
    before = dict(vars(mx)), llama.TransformerBlock.__call__
    plan("--grad-checkpoint")
    assert (dict(vars(mx)), llama.TransformerBlock.__call__) == before


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_absurd_rank_is_refused(precision, train, capsys):
    flags = ["--lora-parameters", "{rank: 1000000000}", "--precision", precision]
    assert not train("run", *flags, status=2).exists()
    assert "lora_parameters.rank" in capsys.readouterr().err


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Flags for a bfloat16 model in which both the activations and the state matter."""
    folder = tmp_path_factory.mktemp("wide")
    write_unread_model(folder / "model", num_hidden_layers=3, intermediate_size=1024)
    data = write_rows(folder / "data", 126, 10)
    return ["--model", folder / "model", "--data", data, "--num-layers", -1, "--val-batches", 0]


@pytest.fixture
def per_tensor_as_unguarded(monkeypatch):
    """Both hold no barrier, and this needs no kernels beyond those of the other tests."""
    build = optimizers.build

    def built(settings, model):
        if settings.per_tensor:
            settings = changed(settings, per_tensor=False, skip_nonfinite=False)
        return build(settings, model)

    monkeypatch.setattr(optimizers, "build", built)


def chosen_in(out):
    return re.findall(r"^  (--[^,]*),", out, re.MULTILINE)


@on_cpu
def test_remedies_come_in_order_and_only_as_needed(plan, wide, kernels, per_tensor_as_unguarded):
    flags = [*wide, *FULL.split()]
    remedies = ["--grad-checkpoint", "--precision bfloat16", "--per-tensor"]
    for count in range(len(remedies) + 1):
        limit = round(1.001 * planned_peak(plan(*flags, *" ".join(remedies[:count]).split())))
        assert chosen_in(plan(*flags, "--memory-limit", limit)) == remedies[:count]


@pytest.mark.parametrize("precision", [["--precision", "float32"], ["--optimizer", "adamw_32bit"]])
def test_what_the_user_set_is_kept(precision, plan, wide):
    flags = [*wide, *FULL.split(), *precision, "--no-grad-checkpoint", "--no-per-tensor"]
    with pytest.warns(UserWarning, match="It would fit with .*--num-layers"):
        out = plan(*flags, "--memory-limit", round(0.6 * planned_peak(plan(*flags))))
    assert chosen_in(out) == [] and "recommended" not in out


def test_bfloat16_is_recommended_only_where_it_matters(plan, wide):
    assert "--precision bfloat16 is recommended" in plan(*wide, *FULL.split())
    assert "recommended" not in plan(*wide) + plan(*FULL.split())


def test_a_choice_is_kept_for_resuming_and_keeps_the_numbers(train, plan, interrupt, capsys):
    flags = ["--num-layers", 2, "--iters", 4, "--optimizer", "sgd"]
    whole, peak = train("whole", *flags), planned_peak(plan(*flags))
    assert not json.loads((whole / "adapter_config.json").read_text())["grad_checkpoint"]
    train("whole", *flags, "--resume", "--memory-limit", round(0.99 * peak), status=2)
    advice = capsys.readouterr().err
    assert "fit with --grad-checkpoint" in advice and "--num-layers 1 in a new run" in advice
    interrupt(1)
    folder = train("run", *flags, "--memory-limit", round(0.99 * peak), status=130)
    assert chosen_in(capsys.readouterr().out) == ["--grad-checkpoint"]
    assert "Peak" in plan(*flags)  # though the folder holds a run
    train("run", *flags, "--resume", "--memory-limit", "1GB")
    assert json.loads((folder / "adapter_config.json").read_text())["grad_checkpoint"]
    assert_same_run(folder, whole)


def test_the_advice_is_true(train, plan, capsys):
    limit = ["--no-grad-checkpoint", "--memory-limit", round(0.7 * planned_peak(plan()))]
    assert not train("run", *limit, status=2).exists()
    assert "--batch-size 1, or with this batch on 2 ranks" in capsys.readouterr().err
    train("run", *limit, "--batch-size", 1, "--iters", 1)
    train("small", "--memory-limit", "1kB", status=2)
    assert "The model alone takes" in capsys.readouterr().err


@pytest.mark.slow
def test_past_what_the_device_recommends_a_run_goes_on_if_it_can(train, plan, monkeypatch, capsys):
    peak, wired = planned_peak(plan("--grad-checkpoint")), []
    device = {"max_recommended_working_set_size": int(peak / 2), "memory_size": int(peak * 2)}
    monkeypatch.setattr(mx, "device_info", lambda *_: device)
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: wired.append(size) or 0)
    with pytest.warns(UserWarning, match="that this machine recommends"):
        train("run", "--iters", 1)
    assert wired == [int(peak / 2), 0] and "--precision" not in capsys.readouterr().out
    device["memory_size"] = int(peak / 2)
    train("small", "--memory-limit", "1GB", status=2)
    assert "that this machine has" in capsys.readouterr().err


def test_the_cache_takes_only_what_the_peak_leaves():
    usual = mx.set_cache_limit(10**9)
    with kept_within(Limit(3_000_000, math.inf, True), peak=2_000_000):
        mx.clear_cache()
        for size in range(400_000, 900_000, 100_000):
            mx.eval(mx.arange(size // 4))
            mx.synchronize()
        assert 0 < mx.get_cache_memory() <= 1_000_000
    assert mx.set_cache_limit(usual) == 10**9
