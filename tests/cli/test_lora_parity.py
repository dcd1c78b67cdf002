"""With mlx-lm's flags and batches, the result is mlx-lm's, and its tools open it."""

import gc
import re
import sys

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm import fuse, lora
from mlx_lm.models import llama

from benchmarks.full_queue import full_queue
from mlx_optim.cli.lora.settings import KEYS
from support import assert_close
from tiny_lm import (
    AS_MLX_LM,
    adapters_of,
    figures,
    flags_for,
    log_of,
    ours,
    shared_figures,
    theirs,
    write_data,
    write_model,
)

BRIEF = ("--iters", 3, "--val-batches", 0)
pytestmark = pytest.mark.once
CASES = {
    "adam": ("", ""),
    "adamw": ("--optimizer adamw", "optimizer_config: {adamw: {weight_decay: 0.5}, sgd: {}}"),
    "muon": ("--optimizer muon", ""),
    "sgd": ("--optimizer sgd --seed 3", "optimizer_config: {sgd: {momentum: 0.9}}"),
    "adafactor": (
        "--optimizer adafactor",
        "optimizer_config: {adafactor: {relative_step: false, scale_parameter: true}}",
    ),
    "dora": ("--fine-tune-type dora --mask-prompt", ""),
    "full": ("--fine-tune-type full --num-layers -1 --val-batches -1", ""),
    "dropout": ("", "lora_parameters: {rank: 2, scale: 4, dropout: 0.3, keys: [mlp.up_proj]}"),
    "accumulated": (
        "--grad-accumulation-steps 3 --grad-checkpoint",
        "lr_schedule: {name: cosine_decay, arguments: [1e-3, 1], warmup: 1, warmup_init: 1e-4}",
    ),
}


@pytest.fixture(autouse=True)
def _undo_gradient_checkpointing(monkeypatch):
    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)


@pytest.fixture
def compare(train, home, tmp_path, capsys):
    def run(*flags):
        # At the usual learning rate, one rounding error derails even mlx-lm within nine steps.
        flags = ("--learning-rate", 1e-3, *flags)
        expected = theirs(*flags_for(home), *flags, "--test", "--adapter-path", tmp_path / "theirs")
        folder = train("ours", *flags, "--test", *AS_MLX_LM)
        assert shared_figures(log_of(folder)) == pytest.approx(shared_figures(expected), rel=1e-4)
        assert_close(adapters_of(folder), adapters_of(tmp_path / "theirs"))
        assert {f.name for f in (tmp_path / "theirs").iterdir()} < {
            f.name for f in folder.iterdir()
        }
        their_loss, our_loss = re.findall(r"Test loss (\S+),", capsys.readouterr().out)
        assert our_loss == their_loss
        return figures(expected)

    return run


@pytest.mark.parametrize("case", CASES)
def test_the_run_is_that_of_mlx_lm(case, compare, tmp_path):
    flags, config = CASES[case]
    (tmp_path / "config.yaml").write_text(f"test_batches: 2\n{config}")
    losses = compare(*flags.split(), "-c", tmp_path / "config.yaml")
    assert losses["8 val_loss"] < losses["0 val_loss"]


@pytest.mark.slow
def test_the_compiled_steps_match_too_with_dropout(compare, tmp_path, compiled):
    (tmp_path / "config.yaml").write_text(CASES["dropout"][1])
    compare("--optimizer", "sgd", "-c", tmp_path / "config.yaml")


def test_a_quantized_model_matches_too(compare, tmp_path):
    compare("--model", write_model(tmp_path / "quantized", bits=4))


def test_long_texts_under_another_feature_are_cut_alike(compare, tmp_path):
    rows = [{"body": "abc" * length} for length in range(1, 9)]
    data = write_data(tmp_path / "texts", train=rows, valid=rows, test=rows)
    (tmp_path / "config.yaml").write_text("text_feature: body")
    compare("--data", data, "--max-seq-length", 12, "-c", tmp_path / "config.yaml")


def test_a_run_starts_from_earlier_adapters_alike(compare, train):
    earlier = train("earlier", "--seed", 1, "--learning-rate", 1e-3, *BRIEF)
    compare("--resume-adapter-file", earlier / "adapters.safetensors")


def test_every_flag_and_key_of_mlx_lm_is_known_and_has_its_default():
    assert vars(lora.build_parser().parse_args([])).keys() <= KEYS.keys()
    other = [
        name for name, default in lora.CONFIG_DEFAULTS.items() if KEYS[name].default != default
    ]
    assert sorted(other) == ["clear_cache_threshold", "optimizer_config", "test_batches"]


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_generate_and_fuse_open_the_result(kind, train, home, tmp_path, monkeypatch):
    folder, fused = train("run", "--fine-tune-type", kind, *BRIEF), tmp_path / "fused"
    words = ["--model", home / "model", "--adapter-path", folder, "--save-path", fused]
    monkeypatch.setattr(sys, "argv", ["fuse", *map(str, words)])
    fuse.main()
    (base, tokenizer), (merged, _) = mlx_lm.load(home / "model"), mlx_lm.load(fused)
    adapted, _ = mlx_lm.load(home / "model", adapter_path=folder)
    tokens = mx.array([tokenizer.encode("u:1+1;a:")])
    assert_close(merged(tokens), adapted(tokens), atol=1e-3)
    assert mx.abs(adapted(tokens) - base(tokens)).max() > 0.1
    texts = [
        mlx_lm.generate(model, tokenizer, "u:1+1;a:", max_tokens=3) for model in (adapted, merged)
    ]
    assert texts[0] == texts[1]


def test_testing_alone_matches_with_and_without_adapters(train, home, capsys):
    flags = [word for word in flags_for(home) if word != "--train"]
    for folder in (train("run", *BRIEF), ""):
        theirs(*flags, "--test", "--test-batches", 2, "--adapter-path", folder)
        assert (
            ours(*flags, "--test", "--test-batches", 2, "--adapter-path", folder, *AS_MLX_LM) == 0
        )
    losses = re.findall(r"Test loss .*", capsys.readouterr().out)
    assert losses[0] == losses[1] != losses[2] == losses[3]


@pytest.mark.slow
@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="so small a model lies in a GPU's queue")
def test_full_fine_tuning_in_int8_peaks_below_mlx_lm(train, home, tmp_path, kernels):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 12}
    model = write_model(tmp_path / "larger", mx.bfloat16, **sizes)
    flags = ["--model", model, "--fine-tune-type", "full", "--num-layers", -1, "--iters", 3]
    flags += ["--batch-size", 1, "--max-seq-length", 4, "--val-batches", 1]
    train("first", *flags, "--precision", "int8", "--iters", 1)  # proves the kernels

    @full_queue()
    def peak_of(run):
        gc.collect()
        mx.reset_peak_memory()
        others = mx.get_active_memory()
        run()
        return mx.get_peak_memory() - others

    stock = peak_of(lambda: theirs(*flags_for(home), *flags, "--adapter-path", tmp_path / "t"))
    guarded = peak_of(lambda: train("guarded", *flags, "--precision", "int8"))
    bare = peak_of(lambda: train("bare", *flags, "--precision", "int8", "--no-skip-nonfinite"))
    assert bare < guarded < stock
