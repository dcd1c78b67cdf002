"""Hugging Face's names for optimizers, against defaults that were recorded from transformers."""

import json
from pathlib import Path

import pytest

import mlx_optim as optim

RECORD = json.loads((Path(__file__).parents[1] / "data/huggingface.json").read_text())
KINDS = {"adamw": optim.AdamW, "lion": optim.Lion, "ademamix": optim.AdEMAMix}
THEIRS = [
    name
    for name in RECORD["optimizers"]
    if name.removeprefix("paged_").split("_")[0] in KINDS
    and name.endswith(("bit", "torch", "torch_fused"))
]


@pytest.mark.parametrize("name", THEIRS)
def test_a_name_brings_its_class_its_precision_and_the_trainer_s_defaults(name):
    optimizer, defaults = optim.get_optimizer(name), RECORD["defaults"]
    kind = KINDS[name.removeprefix("paged_").split("_")[0]]
    assert type(optimizer) is optim.get_optimizer_class(name) is kind
    precisions = {"32bit": "float32", "8bit": "int8", "4bit": "int4"}
    assert optimizer.precision == precisions.get(name.split("_")[-1], kind.DEFAULT_PRECISION)
    assert optimizer.lr == defaults["learning_rate"]
    assert optimizer.weight_decay == defaults["weight_decay"]
    assert optimizer.betas[:2] == (defaults["adam_beta1"], defaults["adam_beta2"])
    if kind is optim.AdamW:
        assert optimizer.bias_correction and optimizer.eps == defaults["adam_epsilon"]


def test_the_record_has_the_names():
    assert len(THEIRS) == 15


def test_a_config_wins_over_the_name_in_any_spelling():
    config = {"learning_rate": "1e-3", " weight_decay": 0.1, "precision": "bfloat16"}
    optimizer = optim.get_optimizer(" Paged-AdamW-8bit ", None, config)
    assert (optimizer.lr, optimizer.weight_decay, optimizer.precision) == (1e-3, 0.1, "bfloat16")


def test_schedule_free_names_are_our_own():
    assert optim.get_optimizer_class("schedule_free_adamw") is optim.ScheduleFreeAdamW
    assert optim.get_optimizer_class("schedule_free_sgd") is optim.ScheduleFreeSgd


def test_an_updater_keeps_the_precision():
    updater = optim.training.Updater(config={"optimizer": "adamw_8bit"}, network={})
    updater.create_optimizer()
    assert updater.get_optimizer().precision == "int8"


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(optim.BuildError, match="Did you mean 'adamw_bnb_8bit'"):
        optim.get_optimizer("adamw_bnb_8bits")
