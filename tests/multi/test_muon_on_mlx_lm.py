"""`muon_with_adamw` on a tiny model of each of mlx-lm's families, whole and with adapters."""

from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_optim as optim
from support import assert_close

pytest.importorskip("mlx_lm")

from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.utils import linear_to_lora_layers

SHARED = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 24}
SHARED |= {"tie_word_embeddings": False}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
CONFIGS = {
    "llama": ATTENTION,
    "mixtral": ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"state_size": 4, "conv_kernel": 3, "time_step_rank": 2}
    | {"use_bias": True, "use_conv_bias": True},
}
PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
HIDDEN = {
    "llama": PROJECTIONS,
    "mixtral": PROJECTIONS | {"gate"},
    "mamba": {"in_proj", "x_proj", "dt_proj", "out_proj"},
}


def tiny(family):
    models = import_module(f"mlx_lm.models.{family}")
    return models.Model(
        models.ModelArgs.from_dict(SHARED | CONFIGS[family] | {"model_type": family})
    )


def learns(model, optimizer):
    tokens = mx.random.randint(0, 20, (2, 9))
    differentiate = nn.value_and_grad(
        model, lambda: nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()
    )
    losses = []
    for _ in range(12):
        loss, gradients = differentiate()
        optimizer.update(model, gradients)
        losses.append(loss.item())
    return losses[-1] < 0.8 * losses[0]


def for_muon(model, optimizer):
    """The last two parts of each name, with the reason."""
    routes = optimizer.routing(model).items()
    return {".".join(n.split(".")[-2:]): r.reason for n, r in routes if r.optimizer == "Muon"}


@pytest.mark.parametrize("family", CONFIGS)
def test_a_whole_model_trains(family):
    model = tiny(family)
    optimizer = optim.muon_with_adamw(model, 0.05)
    chosen = for_muon(model, optimizer)
    assert chosen.keys() == {f"{layer}.weight" for layer in HIDDEN[family]}
    assert sum("each alone" in reason for reason in chosen.values()) == 3 * (family == "mixtral")
    assert learns(model, optimizer)


@pytest.mark.parametrize(("family", "use_dora"), [*((f, False) for f in CONFIGS), ("llama", True)])
def test_adapters_train(family, use_dora):
    model = tiny(family)
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 4, "scale": 2.0, "dropout": 0.0}, use_dora)
    optimizer = optim.muon_with_adamw(model, 0.05, scale_by="adamw_rms")
    chosen = for_muon(model, optimizer)
    assert chosen.keys() == {f"{layer}.lora_{x}" for layer in HIDDEN[family] for x in "ab"}
    assert sum("each alone" in reason for reason in chosen.values()) == 6 * (family == "mixtral")
    assert learns(model, optimizer)


def test_adapters_of_embeddings_and_output_layers_go_to_adamw():
    model = tiny("llama")
    model.freeze()
    config = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": ["model.embed_tokens", "lm_head"]}
    linear_to_lora_layers(model, 1, config)
    routes = optim.muon_with_adamw(model, exclude="*.mlp.*").routing(model).values()
    assert sorted(route.reason for route in routes) == 2 * ["an embedding"] + 2 * [
        "an output layer"
    ]


@pytest.mark.parametrize(("name", "kind"), [("up_proj", SwitchLinear), ("embed_q", MultiLinear)])
def test_each_of_eight_matrices_takes_a_whole_step(name, kind):
    model, gradient = {name: kind(64, 64, 8)}, mx.random.normal((8, 64, 64))
    alone = list(model[name].weight)
    optim.Muon(0.02).update(alone, list(gradient))
    optim.muon_with_adamw(model).update(model, {name: {"weight": gradient}})
    assert_close([model[name].weight], [mx.stack(alone)])
