"""The memory plan is true, costs no memory, and makes a run fit its limit."""

import json
import re
from contextlib import nullcontext

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from benchmarks import plan as benchmark
from benchmarks.plan import planned_and_measured, planned_peak, write_rows
from mlx_optim.cli.lora.fitting import Fitter
from mlx_optim.memory import fitting, loss, queues
from mlx_optim.quirks.tracing import is_compiling_on
from mlx_optim.tree.arrays import size_text
from support import assert_close
from tiny_lm import adapters_of, assert_same_run, flags_for, ours, sums, write_data

pytestmark = pytest.mark.once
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


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@on_cpu
@pytest.mark.parametrize(
    "architecture, is_quantized, flags",
    [
        ("llama", False, "--grad-checkpoint --no-chunked-loss"),
        ("gemma2", False, f"{FULL} --grad-checkpoint --no-skip-nonfinite"),
        ("llama", False, "--batch-size 3 --micro-batch-size 1 --iters 1"),
        slow("llama", False, f"{FULL} --grad-checkpoint --batch-size 2 --micro-batch-size 1"),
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
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)


def write_unread_model(folder, is_half=True, **sizes):
    """Its weights are a hole in the file, which takes no room on the disk."""
    model, config = benchmark.new_model("llama", **sizes)
    model.set_dtype(mx.bfloat16 if is_half else mx.float32)
    benchmark.write_config(folder, config)
    header, end = {}, 0
    for name, weight in tree_flatten(model.parameters()):
        offsets = [end, end := end + weight.nbytes]
        dtype = "BF16" if is_half else "F32"
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": offsets}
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
    assert "1 x 3,001 tokens" in out and re.search(r"\nPeak  \d+\.\d\d GB\n$", out)


def test_the_rows_hold_the_run_s_own_sizes(train, home, capsys):
    folder, out = train("run", "--precision", "bfloat16"), capsys.readouterr().out
    rows = dict(
        re.findall(r"^  (\w+(?: \w+)?)  +(.*)", out[: out.index("Iteration")], re.MULTILINE)
    )
    trained = sum(x.nbytes for x in adapters_of(folder).values())
    frozen = sum(x.nbytes for x in mx.load(str(home / "model/model.safetensors")).values())
    assert list(rows)[3:] == ["Gradients", "Activations", "Logits", "Temporaries"]
    assert rows["Frozen weights"] == size_text(frozen)
    assert rows["Trained weights"] == size_text(trained) == "14.34 kB"


@pytest.fixture
def plan(home, tmp_path, capsys, monkeypatch):
    """`plan(*flags)` gives what `--plan` prints for the tiny model.

    The test's plans are the CPU's on any device, since so small a model lies in a GPU's queue.
    """
    monkeypatch.setattr(queues, "is_for_metal", lambda: False)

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
    assert "temporary arrays cannot be predicted" in plan("--optimizer", "lbfgs")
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
    """Flags for a float32 model in which both the activations and the state matter."""
    folder = tmp_path_factory.mktemp("wide")
    write_unread_model(folder / "model", is_half=False, num_hidden_layers=6, intermediate_size=1024)
    data = write_rows(folder / "data", 62, 10)
    return ["--model", folder / "model", "--data", data, "--num-layers", -1, "--val-batches", 0]


def chosen_in(out):
    return re.findall(r"^  (--[^,]*),", out, re.MULTILINE)


@on_cpu
def test_remedies_come_in_order_and_only_as_needed(plan, wide, kernels):
    flags = [*wide, *FULL.split(), "--micro-batch-size", 4]
    remedies = ["--grad-checkpoint", "--precision bfloat16", "--per-tensor"]
    for count in range(len(remedies) + 1):
        limit = round(1.001 * planned_peak(plan(*flags, *" ".join(remedies[:count]).split())))
        assert chosen_in(plan(*flags, "--memory-limit", limit)) == remedies[:count]


@pytest.mark.parametrize("precision", [["--precision", "float32"], ["--optimizer", "adamw_32bit"]])
@pytest.mark.slow
def test_what_the_user_set_is_kept(precision, plan, wide):
    flags = [*wide, *FULL.split(), *precision, "--no-grad-checkpoint", "--no-per-tensor"]
    flags += ["--micro-batch-size", 4]
    out = plan(*flags, "--memory-limit", round(0.6 * planned_peak(plan(*flags))))
    assert chosen_in(out) == [] and re.search("It would fit with .*--num-layers", out)


def test_int4_is_offered_and_never_chosen(plan, wide):
    flags = [*wide, *FULL.split(), "--batch-size", 1, "--num-layers", 1]
    flags += ["--no-grad-checkpoint", "--per-tensor", "--max-seq-length", 8]
    with_int4 = planned_peak(plan(*flags, "--precision", "int4"))
    out = plan(*flags, "--memory-limit", round(1.001 * with_int4))
    assert "--precision int4" not in chosen_in(out) and "would fit with --precision int4" in out


@pytest.mark.parametrize("rows", [1, 3])
def test_a_batch_is_split_into_the_largest_parts_that_fit(rows, plan, wide):
    flags = [*wide, "--num-layers", 1, "--batch-size", 4, "--no-grad-checkpoint"]
    limit = round(1.001 * planned_peak(plan(*flags, "--micro-batch-size", rows)))
    assert chosen_in(plan(*flags, "--memory-limit", limit)) == [f"--micro-batch-size {rows}"]


def test_what_a_new_run_chooses_is_no_change(train, monkeypatch, capsys):
    monkeypatch.setattr(Fitter, "fit", lambda *_: ({"precision": "bfloat16"}, False))
    config = json.loads((train("run", "--iters", 0) / "adapter_config.json").read_text())
    assert (config["precision"], config["mlx_optim_changes"]) == ("bfloat16", [])
    assert "Changed" not in capsys.readouterr().out


def test_a_resumed_run_is_split_to_fit(train, plan, capsys):
    whole, limit = train("whole", "--iters", 2), planned_peak(plan("--micro-batch-size", 1))
    train("run", "--iters", 1)
    folder = train("run", "--resume", "--iters", 2, "--memory-limit", round(1.001 * limit))
    assert chosen_in(capsys.readouterr().out) == ["--micro-batch-size 1"]
    assert_close(adapters_of(folder), adapters_of(whole), rtol=1e-4, atol=1e-6)


def test_small_command_buffers_are_used_only_if_they_make_a_run_fit(
    train, plan, monkeypatch, capsys
):
    used = []
    monkeypatch.setattr(fitting, "small_buffers", lambda: used.append(True) or nullcontext())
    monkeypatch.setattr(queues, "SMALL_BUFFERS", -1)  # so that they matter to so small a model
    flags = ["--no-grad-checkpoint", "--iters", 1]
    with benchmark.metal_queue():
        peak = planned_peak(plan(*flags))
        train("roomy", *flags, "--memory-limit", round(1.01 * peak))
        assert not used
        train("tight", *flags, "--memory-limit", round(0.99 * peak))
    out = capsys.readouterr().out
    assert used and "small command buffers" in out and chosen_in(out) == []


def test_a_gated_delta_model_has_its_activations_at_any_length(tmp_path, capsys):
    model = benchmark.write_model(tmp_path / "model", "qwen3_5", **SMALL, num_hidden_layers=2)
    data = write_rows(tmp_path / "data", 2000, 10)
    assert ours("--model", model, "--data", data, "--num-layers", -1, "--plan") == 0
    states = 4 * 2000 * (4 * 4 * 32 * 32)  # one layer's, for each row and token
    out = capsys.readouterr().out
    assert "cannot be predicted" not in out and planned_peak(out) > 2 * states


def test_sharded_layers_are_planned_as_checkpointed(plan, wide, compiled):
    out = plan(*wide, "--batch-size", 1, "--shard-weights")
    on_two = float(re.search(r"On 2 ranks, each would peak at (\S+) MB", out)[1])
    assert 1e6 * on_two < planned_peak(out)


def test_nothing_is_compiled_on_the_cpu_s_stream(plan, monkeypatch, compiled):
    """That needs g++, which a Mac may not have."""
    stream, modes = mx.stream, []
    monkeypatch.setattr(mx, "stream", lambda x: modes.append(is_compiling_on()) or stream(x))
    plan()
    assert modes and not any(modes)


def test_a_choice_is_kept_for_resuming_and_keeps_the_numbers(train, plan, interrupt, capsys):
    flags = ["--num-layers", 2, "--iters", 4, "--optimizer", "sgd", "--micro-batch-size", 2]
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
    assert_same_run(folder, train("checkpointed", *flags, "--grad-checkpoint"))
    assert_close(adapters_of(folder), adapters_of(whole))


def test_the_advice_is_true(train, plan, capsys):
    limit = ["--memory-limit", round(0.7 * planned_peak(plan()))]
    limit += ["--no-grad-checkpoint", "--no-per-tensor", "--precision", "float32"]
    limit += ["--micro-batch-size", 2]
    assert not train("run", *limit, status=2).exists()
    assert "--micro-batch-size 1" in capsys.readouterr().err
    train("run", *limit, "--micro-batch-size", 1, "--iters", 1)
    train("small", "--memory-limit", "1kB", status=2)
    assert "The model alone takes" in capsys.readouterr().err


def test_a_run_that_cannot_fit_is_traced_only_a_few_times(plan, wide, monkeypatch):
    traced, trace = [], loss.trace
    monkeypatch.setattr(loss, "trace", lambda *x: traced.append(x) or trace(*x))
    out = plan(*wide, *FULL.split(), "--precision", "float32", "--memory-limit", "1kB")
    assert "No smaller length or number of layers" in out
    assert len(traced) <= 5  # as given, checkpointed, split, on 8 ranks, and at the smallest sizes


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
