"""Each key of an `Updater`'s config that bears on the update is applied, or is refused."""

import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map

import mlx_optim as optim
from mlx_optim.training import Accumulate, Ema, Updater
from support import as_numpy

BLACKLIST = "weight_decay_modules_blacklist"
ACCUMULATION = "accum_grad_multiple_step"


def make(config, network=None, **arguments):
    network = {"w": mx.array(0.0)} if network is None else network
    return Updater(config={"optimizer": "sgd"} | config, network=network, **arguments)


def moved(updater):
    before = updater.network["w"].item()
    updater.step({"w": mx.array(1.0)})
    return pytest.approx(before - updater.network["w"].item(), rel=1e-5)


def refused(config):
    """The keys that the error names."""
    with pytest.raises(optim.BuildError, match="Updater does not apply") as caught:
        make(config)
    return set(re.findall(r"'([^']+)'", str(caught.value).partition(". ")[0]))


# The learning rate


@pytest.mark.parametrize(("name", "default"), [("adamw", 1e-3), ("lion", 1e-4), ("sgd", 1e-3)])
def test_with_no_learning_rate_the_optimizer_has_its_default(name, default):
    """These are PyTorch's and RETURNN's defaults. Each rule's first step is its learning rate."""
    assert moved(make({"optimizer": name})) == default
    half = {"dynamic_learning_rate": lambda learning_rate, **_: learning_rate / 2}
    assert moved(make({"optimizer": name} | half)) == default / 2
    assert moved(make({"optimizer": name}, initial_learning_rate=1.0)) == 1


def test_adafactor_then_takes_its_relative_step(tmp_path):
    first, second = (make({"optimizer": "adafactor"}, {"w": mx.full(3, 0.02)}) for _ in range(2))
    for _ in range(30):
        first.step({"w": -mx.ones(3)})
    assert first.network["w"].tolist() == pytest.approx([0.02 * 1.01**30] * 3, rel=1e-5)
    first.save_optimizer(tmp_path / "state")
    second.load_optimizer(tmp_path / "state")
    assert second.optimizer.step.item() == 30


@pytest.mark.parametrize("key", ["learning_rate", "lr", "Learning-Rate", "learningRate", " LR "])
@pytest.mark.parametrize("value", [0.25, "2.5e-1", " 0.25 "])
def test_the_learning_rate_as_people_type_it(key, value):
    assert make({key: value}).get_effective_learning_rate() == 0.25


def test_the_learning_rate_feeds_the_dynamic_one_until_another_is_set(either_path):
    half = {"dynamic_learning_rate": lambda learning_rate, **_: learning_rate / 2}
    updater = make({"learning_rate": 0.5} | half)
    assert moved(updater) == 0.25
    updater.set_learning_rate(4)
    updater.create_optimizer()
    assert moved(updater) == 2


def test_the_learning_rate_may_be_a_schedule(either_path):
    updater = make({"learning_rate": {"name": "exponential_decay", "init": 4, "decay_rate": 0.5}})
    assert [moved(updater) for _ in range(3)] == [4, 2, 1]


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {"initial_learning_rate": 0.1}),
        ({"lr": 0.1}, {}),
        ({"optimizer": {"class": "sgd", "lr": 0.1}}, {}),
        ({"optimizer": optim.Sgd(0.1)}, {}),
        ({"optimizer": Ema(optim.Sgd(0.1))}, {}),
    ],
)
def test_two_learning_rates_must_agree(config, arguments):
    assert moved(make(config | {"learning_rate": 0.1}, **arguments)) == 0.1
    with pytest.raises(optim.BuildError, match=r"is 0\.[15], but .* is 0\.[15]\. Give only one"):
        make(config | {"learning_rate": 0.5}, **arguments)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"learning_rate": x}, "must be a number") for x in ("0,1", -1, [0.1], lambda a, b: 1)),
        ({"lr": lambda _: 1, "dynamic_learning_rate": lambda **_: 1}, "would replace the schedule"),
        ({"optimizer": "psgld"}, "needs a value for lr"),
        ({"lr": 0.1, "optimizer": optim.Adafactor()}, "relative_step=False"),
        ({ACCUMULATION: 2, "optimizer": Accumulate(optim.Sgd(1), 2)}, "optimizer accumulates"),
        ({BLACKLIST: ["Linear"], "optimizer": optim.AdamW(0.1)}, "already decides"),
        ({BLACKLIST: ["Linear"], "optimizer": {"class": "sgd", BLACKLIST: []}}, "already decides"),
    ],
)
def test_what_would_be_ignored_is_refused(config, message):
    with pytest.raises(optim.BuildError, match=message):
        make(config)


# Other keys


def test_accumulation_is_applied_and_the_mean_is_clipped():
    updater = make({"lr": 1, ACCUMULATION: 3, "gradient_clip": 4})
    seen = []
    for gradient in (1, 2, 6, 9, 9, 9):
        updater.step({"w": mx.array(float(gradient))})
        seen.append(updater.network["w"].item())
    assert seen == pytest.approx([0, 0, -3, -3, -3, -7])


RETURNN = {
    "grad_scaler": {"init_scale": 1024},
    "learning_rates": [1e-5, 1e-4],
    "learning_rate_control": "newbob_multi_epoch",
    "min_learning_rate": 1e-6,
    "newbob_multi_num_epochs": 20,
    "optimizer_epsilon": 1e-8,
    "gradient_nan_inf_filter": True,
    "decouple_constraints": True,
}
HUGGING_FACE = {
    "lr_scheduler_type": "cosine",
    "warmup_steps": 100,
    "warmup_ratio": 0.1,
    "adam_beta2": 0.95,
    "adam_beta1": 0,
    "adam_epsilon": "1e-6",
    "gradient_accumulation_steps": "8",
    "optim_args": "rank=64",
}
OTHERS = {"Weight-Decay": 0.1, "wieght_decay": 0.1, "lerning_rate": 0.1, "warmupSteps": 9}
OTHERS |= {"dampening": 0.1, "momentum": 0.9, "betas": (0.9, 0.95), "ema_decay": 0.999}
OTHERS |= {"clip": 0.25, "clipping": 1.0, "clip_max_norm": 0.1, "max_norm": 1.0}
UNRELATED = {
    "backend": "torch",
    "batch_size": 15_000,
    "max_seqs": 200,
    "num_epochs": 500,
    "behavior_version": 21,
    "extern_data": {"data": {"dim": 80}},
    "train_step": print,
    "torch_amp": "bfloat16",
    "learning_rate_file": "learning_rates",
    "log_grad_norm": True,
    "cleanup_old_models": True,
    "apply_cleanup_old_models_to_optim_states": True,
    "stop_on_nonfinite_train_score": True,
    "gradient_checkpointing": True,
    "eval_accumulation_steps": 4,
    "rms_norm_eps": 1e-6,
    "batch_norm_momentum": 0.1,
    "transforms": ["crop"],
    "_lr": 3,
    "__builtins__": {"print": print},
}


@pytest.mark.parametrize(
    "keys", [RETURNN, HUGGING_FACE, OTHERS], ids=["returnn", "hugging_face", "others"]
)
def test_one_error_names_the_keys_of_the_update_and_no_others(keys):
    assert refused(UNRELATED | keys) == set(keys)


def test_keys_that_ask_for_nothing_are_quiet():
    idle = {"accum_grad_multiple_step": 1, "grad_scaler": None, "warmup_ratio": "0.0"}
    idle |= {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {}, "weight_decay": 0}
    idle |= {"warmup_steps": 0, "gradient_accumulation_steps": 1}
    assert make(UNRELATED | idle).optimizer.weight_decay == 0
    assert refused(idle | {"optimizer": "adamw"}) == {"weight_decay"}  # AdamW's default is 0.01


# What decays


def layer(name, shape=(2,), **children):
    module = type(name, (nn.Module,), {})()
    module.weight = mx.ones(shape)
    for key, child in children.items():
        setattr(module, key, child)
    return module


def network():
    return layer(
        "Network",
        embedding=nn.Embedding(2, 2),
        attention=layer("MultiHeadAttention", (2, 2)),
        gated=layer("MambaRMSNormGated"),
        per_head=layer("LayerNormPerHead", (2, 2)),
        scaled=layer("ScaleNorm", ()),
        final_norm=layer("Gain"),
        block=layer("NormAttnNorm", (2, 2), inner=nn.Linear(2, 2)),
        spectral=layer("SpectralNormLinear", (2, 2)),
        fused=layer("LayerNormLinear", (2, 2)),
        prior=layer("NormalPrior"),
    ).apply(mx.ones_like)


def spared(model, **options):
    updater = make({"optimizer": {"class": "adamw", "lr": 1, "weight_decay": 0.5} | options}, model)
    updater.step(tree_map(mx.zeros_like, model.trainable_parameters()))
    weights = {k: w for k, w in as_numpy(model.parameters()).items() if k.endswith("weight")}
    assert all(set(w.flat) in ({0.5}, {1}) for w in weights.values())
    return {key.removesuffix(".weight") for key, w in weights.items() if (w == 1).all()}


def test_a_models_own_norm_layers_get_no_decay(either_path):
    assert spared(network()) == {"embedding", "gated", "per_head", "scaled", "final_norm"}


def test_mlx_lms_gated_norm_gets_no_decay(either_path):
    mamba = pytest.importorskip("mlx_lm.models.mamba2")
    assert spared(layer("Network", gated=mamba.MambaRMSNormGated(2))) == {"gated"}


@pytest.mark.parametrize(
    ("blacklist", "expected"),
    [
        (["rf.Embedding", "rf.LearnedRelativePositionalEncoding"], {"embedding"}),
        (["torch.nn.EmbeddingBag", "rf.RelPosSelfAttention", "T5LayerNorm", "rf.LSTM"], set()),
        ([type("Rotary", (), {}), "torch.nn.GRUCell", "torch.nn.SyncBatchNorm"], set()),
        (["torch.nn.MultiheadAttention"], {"attention"}),
        ({"rf.RMSNorm"}, {"gated"}),
        ("embedding, layer_norm", {"embedding", "per_head"}),
    ],
)
def test_a_network_need_not_have_every_layer(blacklist, expected, either_path):
    assert spared(network(), **{BLACKLIST: blacklist}) == expected


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rf.Embeding", "Embedding"),
        ("torch.nn.Embeddings", "Embedding"),
        ("torch.nn.LayerNrom", "LayerNorm"),
        ("rf.LearnedRelativePositionalEncodng", "LearnedRelativePositionalEncoding"),
        ("NormalPiror", "NormalPrior"),
    ],
)
def test_a_misspelt_layer_is_refused(typed, meant):
    with pytest.raises(optim.BuildError, match=f"Did you mean '{meant}'"):
        make({BLACKLIST: [typed]}, network())


def test_a_layer_that_is_like_none_is_named():
    with pytest.warns(UserWarning, match="'rf.Embed' matches no known layer"):
        make({BLACKLIST: ["Embedding", "rf.Embed"]})
