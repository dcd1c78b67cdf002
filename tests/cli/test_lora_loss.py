"""The command's loss is in chunks wherever that gives mlx-lm's numbers in less memory."""

from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss

from mlx_optim.cli.lora import loss as losses
from mlx_optim.cli.lora.head import split_of
from mlx_optim.cli.lora.model import adapt
from mlx_optim.cli.lora.rules import complete
from mlx_optim.quirks.random import current_key
from support import assert_close
from tiny_lm import CONFIG, flags_for, ours

GEMMA = {"head_dim": 16, "num_key_value_heads": 1, "query_pre_attn_scalar": 16}
GRANITE = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
USUAL = {"num_key_value_heads": 2, "rope_theta": 1e4, "max_position_embeddings": 64}
KINDS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "gemma2": GEMMA | {"final_logit_softcapping": 0.5},
    "gemma3": {"text_config": CONFIG | GEMMA | {"sliding_window_pattern": 2}},
    "cohere": USUAL | {"logit_scale": 0.25},
    "granite": USUAL | dict.fromkeys(GRANITE, 3.0) | {"attention_bias": True, "mlp_bias": True},
    "minicpm": USUAL | {"dim_model_base": 8, "scale_depth": 1.4, "scale_emb": 12},
}
NEOX = {"layer_norm_eps": 1e-5, "rotary_emb_base": 1e4, "rotary_pct": 0.5}
BATCH = mx.arange(2 * 34).reshape(2, 34) * 7 % 100, mx.array([[0, 34], [5, 20]])


def new_model(kind="tied", **config):
    name = "llama" if kind.endswith("tied") else kind
    module = import_module(f"mlx_lm.models.{name}")
    config = CONFIG | {"model_type": name} | KINDS.get(kind, {}) | config
    return module.Model(module.ModelArgs.from_dict(config))


def adapted(model, **given):
    settings = complete({"train": True, "num_layers": 1} | given)
    adapt(model, settings)
    return model, settings


def adapters(**options):
    return {"lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0} | options}


@pytest.fixture
def chunked_calls(monkeypatch):
    calls, original = [], losses.chunked_cross_entropy

    def counted(hidden, head, *arguments, **options):
        calls.append(head)
        return original(hidden, head, *arguments, **options)

    monkeypatch.setattr(losses, "chunked_cross_entropy", counted)
    return calls


def assert_like_mlx_lm(model, settings):
    loss, notice = losses.checked_loss_for(model, settings)
    actual, expected = (nn.value_and_grad(model, f)(model, *BATCH) for f in (loss, default_loss))
    assert notice is None
    assert_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize("train_embeddings", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_head_gives_mlx_lms_gradients(kind, train_embeddings, chunked_calls):
    model = new_model(kind)
    assert_like_mlx_lm(*adapted(model, fine_tune_type="full", train_embeddings=train_embeddings))
    (head,) = chunked_calls
    assert len(head.weights) == train_embeddings  # and so never an untied embedding


@pytest.mark.parametrize(("kind", "key"), [("tied", "model.embed_tokens"), ("untied", "lm_head")])
def test_a_quantized_head_may_have_adapters(kind, key, chunked_calls):
    nn.quantize(model := new_model(kind), 32)
    model, settings = adapted(model, **adapters(keys=[key, "mlp.up_proj"]))
    model.apply(lambda x: x + 0.1, lambda _, name, __: name == "lora_b")
    assert_like_mlx_lm(model, settings)
    assert len(chunked_calls[0].weights) == 2


def test_the_choice_reads_no_weight():
    model, settings = adapted(new_model("gemma2"), train_embeddings=True)
    chosen = []

    def with_placeholders(*weights):  # to evaluate one of these is an error
        model.update(tree_unflatten(list(zip(names, weights))))
        chosen.append(losses.loss_for(model, settings)[0])
        return weights[0]

    names, weights = zip(*tree_flatten(model.parameters()))
    mx.export_function(lambda _: None, with_placeholders, *weights)
    assert chosen and losses._whole_loss not in chosen


@pytest.mark.parametrize("is_training", [True, False])
def test_the_comparison_leaves_the_model_and_the_random_state(is_training):
    model, settings = adapted(new_model(), **adapters(dropout=0.5))
    key, before = current_key(), tree_flatten(model.train(is_training).parameters())
    assert losses.checked_loss_for(model, settings)[1] is None
    assert mx.array_equal(current_key(), key)
    assert all(x is y for (_, x), (_, y) in zip(before, tree_flatten(model.parameters())))
    assert type(model.model) is llama.LlamaModel
    assert {module.training for module in model.modules()} == {is_training}


class MixesTokens(llama.Model):
    def __call__(self, inputs):
        return super().__call__(inputs).cumsum(axis=1)


class ReadsTokens(llama.Model):
    def __call__(self, inputs):
        return super().__call__(inputs) * (1 + inputs[..., None])


@pytest.mark.parametrize(
    ("make", "given", "reason"),
    [
        (lambda: MixesTokens(new_model().args), {}, "gives other logits"),
        (lambda: ReadsTokens(new_model().args), {}, "cannot be run by itself"),
        (lambda: new_model("gpt_neox", **USUAL, **NEOX), {}, "cannot be run by itself"),
        (lambda: new_model("untied"), adapters(keys=["lm_head"], dropout=0.1), "dropout"),
        (new_model, {"train_embeddings": True, "max_seq_length": 5}, "would not lower the peak"),
    ],
)
def test_the_plain_loss_is_used_with_a_reason(make, given, reason):
    loss, notice = losses.checked_loss_for(*adapted(make(), **given))
    assert loss is losses._whole_loss and reason in notice


@pytest.mark.parametrize(("flag", "calls"), [("--chunked-loss", 5), ("--no-chunked-loss", 0)])
def test_training_validation_and_test_follow_the_flag(flag, calls, train, chunked_calls, capsys):
    train("run", flag, "--iters", 1, "--test", "--test-batches", 2)
    modes = [head.training for head in chunked_calls[-5:]]  # the plan traces the loss before these
    assert modes == [True, False, False, False, False][:calls]
    assert "Using the plain loss" not in capsys.readouterr().out


def test_the_command_says_once_that_it_uses_the_plain_loss(train, home, monkeypatch, capsys):
    monkeypatch.setattr(llama, "Model", ReadsTokens)
    folder = train("run", "--iters", 1, "--test")
    assert capsys.readouterr().out.count("Using the plain loss") == 1
    flags = [word for word in flags_for(home) if word != "--train"]
    assert ours(*flags, "--test", "--adapter-path", folder) == 0
    assert capsys.readouterr().out.count("Using the plain loss") == 1


def test_a_model_may_have_thousands_of_parameters():
    model = new_model("untied")
    model.spare = [mx.zeros(1) for _ in range(2100)]
    model["lm_head"] = model.pop("lm_head")  # so that it is the last
    assert split_of(model).trained == ("lm_head.weight",)
