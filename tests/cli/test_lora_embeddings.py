"""`--train-embeddings`: what is trained, and that the result loads and resumes."""

import json
import re

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_optim.cli.lora.model import adapt, trainable
from mlx_optim.cli.lora.rules import complete
from support import assert_close
from tiny_lm import (
    AS_MLX_LM,
    CONFIG,
    adapters_of,
    assert_same_run,
    flags_for,
    ours,
    theirs,
    write_model,
)

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("planned_once")]

OUTSIDE = {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
FLAGS = ("--train-embeddings", "--iters", 3, "--learning-rate", 1e-3)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("untied") / "model", tie_word_embeddings=False)


def only_testing(home):
    return [*(word for word in flags_for(home) if word != "--train"), "--test"]


@pytest.mark.parametrize("kind", ["full", "lora", "dora"])
def test_they_are_trained_and_load_in_both_commands(kind, train, home, untied, capsys):
    folder = train("run", *FLAGS, "--model", untied, "--fine-tune-type", kind, "--test", *AS_MLX_LM)
    saved, base = adapters_of(folder), mx.load(str(untied / "model.safetensors"))
    assert {name for name in saved if ".layers.1." not in name} == OUTSIDE
    assert all(mx.abs(saved[name] - base[name]).max() > 1e-3 for name in OUTSIDE)

    printed = capsys.readouterr().out
    for_mlx_lm = folder if kind == "full" else folder / "merged"
    assert (f"--adapter-path {for_mlx_lm}" in printed) == (kind != "full")
    flags = (*only_testing(home), "--model", untied, "--adapter-path")
    theirs(*flags, for_mlx_lm)
    assert [ours(*flags, each, *AS_MLX_LM) for each in (folder, for_mlx_lm, "")] == [0, 0, 0]
    *adapted, bare = re.findall(r"Test loss (\S+),", printed + capsys.readouterr().out)
    assert adapted == [adapted[0]] * 4 and float(adapted[0]) < float(bare)


def test_the_merged_model_is_the_adapted_one_with_adapters_on_its_embedding(train, home):
    adapters = {"rank": 2, "scale": 9, "dropout": 0, "keys": ["model.embed_tokens", "mlp.up_proj"]}
    folder = train("run", *FLAGS, "--lora-parameters", json.dumps(adapters))
    expected, _ = mlx_lm.load(home / "model")
    linear_to_lora_layers(expected, 1, adapters)
    expected.load_weights(str(folder / "adapters.safetensors"), strict=False)
    merged, _ = mlx_lm.load(home / "model", adapter_path=folder / "merged")
    assert_close(merged(mx.array([[1, 2, 3]])), expected(mx.array([[1, 2, 3]])))


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_run_resumes_exactly(kind, train, interrupt):
    flags = (*FLAGS, "--fine-tune-type", kind)
    if kind == "lora":
        flags += ("--lora-parameters", "{dropout: 0.2}")
    whole = train("whole", *flags)
    interrupt(1)
    train("broken", *flags, status=130)
    assert_same_run(resumed := train("broken", *flags, "--resume"), whole)
    if kind == "lora":
        assert_close(adapters_of(resumed / "merged"), adapters_of(whole / "merged"), 0, 0)


def test_a_new_run_leaves_no_merged_weights_of_an_old_one(train):
    assert (train("run", *FLAGS, "--iters", 1) / "merged").exists()
    assert not (train("run", "--iters", 1, "--overwrite") / "merged").exists()


@pytest.mark.parametrize("part", ["model.embed_tokens", "model.layers.1.mlp.up_proj"])
def test_a_quantized_model_is_refused_before_anything_is_written(part, train, tmp_path, capsys):
    model = write_model(tmp_path / "model", bits=4, quantizes=lambda path, _: path == part)
    assert not train("run", *FLAGS, "--model", model, status=2).exists()
    assert f"not quantized, as {part} is" in capsys.readouterr().err


def test_adapters_of_another_model_are_refused(train, home, untied, capsys):
    folder = train("run", *FLAGS, "--iters", 1, "--model", untied)
    assert ours(*only_testing(home), "--adapter-path", folder) == 2
    assert "lm_head.weight" in capsys.readouterr().err


def test_weights_that_text_never_reaches_stay_frozen():
    model = llama.Model(llama.ModelArgs.from_dict(CONFIG))
    model.vision_tower = nn.Linear(2, 2)
    adapt(model, complete({"train": True, "train_embeddings": True, "num_layers": 1}))
    outside = {name for name in trainable(model) if ".layers." not in name}
    assert outside == OUTSIDE - {"lm_head.weight"}


def test_a_start_from_weights_that_will_not_be_saved_is_refused(train, capsys):
    folder = train("first", *FLAGS, "--iters", 1)
    train("second", "--resume-adapter-file", folder / "adapters.safetensors", status=2)
    assert "such as model.embed_tokens" in capsys.readouterr().err

    before = (start := folder / "merged/adapters.safetensors").read_bytes()
    full = ("--fine-tune-type", "full", "--resume-adapter-file", start)
    train("first", "--iters", 1, "--overwrite", "--train-embeddings", *full)
    assert start.read_bytes() == before
