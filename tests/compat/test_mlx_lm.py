"""A tiny random Llama, trained by mlx-lm's own trainer."""

import json
import string

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as real
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from benchmarks import finetune as full_finetune
from benchmarks import spikes
from mlx_optim import compat
from support import assert_close, assert_identical

mlx_lm = pytest.importorskip("mlx_lm")

from mlx_lm.models import llama  # noqa: E402
from mlx_lm.tuner import trainer, utils  # noqa: E402
from tokenizers import Tokenizer, models  # noqa: E402

from examples import finetune_lora  # noqa: E402

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(string.printable),
}
SCHEDULE = {"name": "cosine_decay", "arguments": [0.02, 20], "warmup": 2}


def tiny_llama():
    mx.random.seed(0)
    return llama.Model(llama.ModelArgs.from_dict(CONFIG))


class Reports(list):
    def on_train_loss_report(self, report):
        self.append((report["train_loss"], report["learning_rate"]))


def trained(optimizer, folder, build=tiny_llama, **options):
    """Each step's loss and learning rate, and the final weights."""
    mx.random.seed(0)
    model, reports = build(), Reports()
    np.random.seed(0)
    data = [(list(range(start, start + 12)), 0) for start in range(8)]
    args = trainer.TrainingArgs(4, 12, steps_per_report=1, adapter_file=folder / "adapters")
    trainer.train(model, optimizer, data, args=args, training_callback=reports, **options)
    return np.array(reports), model.parameters()


@pytest.mark.parametrize(
    "ours, name", [(compat.AdamW, "AdamW"), (optim.AdamW, "AdamW"), (compat.Muon, "Muon")]
)
def test_the_losses_are_those_of_mlx_optimizers(ours, name, tmp_path, monkeypatch):
    expected, _ = trained(
        getattr(real, name)(learning_rate=utils.build_schedule(SCHEDULE)), tmp_path
    )
    monkeypatch.setattr(utils, "opt", compat)  # the one import that changes
    reports, _ = trained(ours(learning_rate=utils.build_schedule(SCHEDULE)), tmp_path)
    np.testing.assert_allclose(reports, expected, rtol=1e-4)
    assert reports[-1, 0] < 0.8 * reports[0, 0]


@pytest.mark.slow
def test_the_trainer_s_compiled_step_agrees_too(tmp_path):
    def loss(model, batch, lengths):  # a Llama would build twenty kernels
        return model(batch).square().sum(), lengths.sum()

    options = {"build": lambda: nn.Embedding(20, 3), "loss": loss}
    expected = trained(real.AdamW(0.02), tmp_path, **options)
    mx.enable_compile()
    assert_close(trained(compat.AdamW(0.02), tmp_path, **options), expected)


@pytest.fixture
def folder(tmp_path):
    """It holds a model whose tokens are characters."""
    folder = tmp_path / "model"
    folder.mkdir()
    weights = dict(tree_flatten(tiny_llama().parameters()))
    mx.save_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    letters = {letter: index for index, letter in enumerate(string.printable)}
    Tokenizer(models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "\f"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_the_benchmark_of_full_fine_tuning_runs_every_setup(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(full_finetune, "HELD_OUT", 4)
    options = ["--model", folder, "--layers", 1, "--steps", 3, "--lr", 1e-3, "--out", tmp_path]
    full_finetune.main(map(str, options))
    rows = json.loads((tmp_path / "finetune.json").read_text())["results"]
    assert len(rows) == 7 and all(row["after"] < row["held-out loss before"] for row in rows)


def test_the_benchmark_of_spikes_learns_through_every_fault(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(full_finetune, "HELD_OUT", 4)
    monkeypatch.setattr(spikes, "EVERY", 1)
    options = ["--model", folder, "--layers", 1, "--steps", 5, "--lr", 1e-3, "--out", tmp_path]
    spikes.main(map(str, options))
    rows = json.loads((tmp_path / "spikes.json").read_text())["results"]
    assert len(rows) == 3 and all(row["after"] < row["held-out loss before"] for row in rows)


@pytest.fixture
def finetune(folder, tmp_path):
    """Runs the example."""
    (tmp_path / "text").write_text(finetune_lora.topics["assert"][:400], "utf-8")
    fixed = ["--model", folder, "--text", tmp_path / "text", "--steps", 14, "--length", 16]

    def run(out, *more):
        return finetune_lora.main(map(str, [*fixed, "--lr", 0.1, "--out", tmp_path / out, *more]))

    return run


def test_the_example_learns_and_resumes_exactly(finetune, tmp_path):
    losses, before, after = finetune("unbroken")
    assert after < before - 0.1
    assert finetune("broken", "--stop-after", 5)[0] == losses[:5]
    assert finetune("broken", "--resume")[::2] == (losses, after)
    whole, resumed = (
        mlx_lm.load(tmp_path / "model", adapter_path=tmp_path / out)[0].parameters()
        for out in ("unbroken", "broken")
    )
    assert_identical(resumed, whole)


def test_the_example_explains_bad_arguments(finetune):
    with pytest.raises(SystemExit, match="Did you mean 'AdamW'"):
        finetune("out", "--optimizer", "adamww")
    with pytest.raises(SystemExit, match="to resume from"):
        finetune("out", "--resume")
    finetune("out", "--optimizer", "lion", "--stop-after", 1)
    with pytest.raises(SystemExit, match=r"other arguments.*'seed': 0"):
        finetune("out", "--optimizer", "lion", "--resume", "--seed", 1)
