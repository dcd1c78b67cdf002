"""A config as people type it gives the same settings, or a message before the model loads."""

import json
import re
import shutil

import mlx.core as mx
import mlx_lm
import pytest
import yaml
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.models import llama

from mlx_optim import ASGD, cli
from mlx_optim.cli.lora import learning_rates, optimizers
from mlx_optim.cli.lora import model as models
from mlx_optim.cli.lora.parsing import flags_in, given_by
from mlx_optim.cli.lora.rules import complete
from mlx_optim.errors import BuildError
from mlx_optim.training.recompute import trainable
from support import assert_close, assert_identical
from tiny_lm import CONFIG, ROOT, adapters_of, assert_same_run, ours, write_model
from tools import generate_keys

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("planned_once")]

CLEAN = """\
train: true
batch_size: 2
learning_rate: 0.0001
optimizer: adamw
optimizer_config:
  adamw:
    weight_decay: 0.1
lora_parameters: {rank: 4, scale: 20.0, dropout: 0.0}
clear_cache_threshold: 1500000000
"""


@pytest.fixture
def settings_of(tmp_path):
    def read(config, *flags, file="c.yaml"):
        (tmp_path / file).write_bytes(config if isinstance(config, bytes) else config.encode())
        given = given_by(words := ["-c", str(tmp_path / file), *map(str, flags)])
        return complete(given | {"config": None}, None, given.keys() - flags_in(words).keys())

    return read


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        ("\n" + CLEAN).encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("batch_size", "Batch-Size").replace("learning_rate", "lr"),
        CLEAN + "iters: 01000\nwandb:\nuse_dora: false\nhf_dataset: false",
        CLEAN.replace("batch_size: 2", "batch_size: '2'"),
        CLEAN.replace("0.0001", "1e-4").replace("true", "'Yes'"),
        CLEAN.replace("adamw", "AdamW"),
        CLEAN.replace("  adamw:\n", ""),
        CLEAN.replace("  adamw:\n", "  sgd: {momentum: 0.9}\n  muon:\n  adamw:\n"),
        CLEAN.replace(", scale: 20.0, dropout: 0.0", ""),
        CLEAN.replace("1500000000", "1.5 gb"),
        CLEAN + "lr_schedule:\nseed: null\n",
    ],
)
def test_other_spellings_give_the_same_settings(typed, settings_of):
    assert settings_of(typed) == settings_of(CLEAN)


@pytest.mark.parametrize(
    "typed, size",
    [("12GB", 12e9), ("12g", 12e9), ("12 GiB", 12 * 2**30), ("0.5 gb", 5e8), ("12000000", 12e6)],
)
def test_a_memory_limit_is_read_as_it_is_typed(typed, size, settings_of):
    assert settings_of(f"plan: true\nmemory_limit: {typed}").memory_limit == size
    assert settings_of(CLEAN, "--memory-limit", typed).memory_limit == size


def test_a_negated_flag_is_a_key_too(settings_of):
    assert settings_of(CLEAN + "no_chunked_loss: true") == settings_of(CLEAN, "--no-chunked-loss")
    assert settings_of(CLEAN + "no-chunked-loss: false").chunked_loss
    assert not settings_of(CLEAN + "grad_checkpoint: true", "--no-grad-checkpoint").grad_checkpoint


def test_a_flag_for_how_to_start_beats_the_files(settings_of):
    assert not settings_of(CLEAN + "overwrite: true", "--resume-from", "4").overwrite
    assert settings_of(CLEAN + "resume_from: 4", "--resume").resume_from is None


def test_a_flag_beats_the_file_and_its_absence_does_not(settings_of):
    config = CLEAN + "trust_remote_code: true\nskip_nonfinite: true\noverwrite: true"
    settings = settings_of(config, "--batch-size", "8", "--no-skip-nonfinite", "--resume")
    assert (settings.batch_size, settings.skip_nonfinite, settings.overwrite) == (8, False, False)
    assert settings.trust_remote_code and settings.clear_cache_threshold == 1_500_000_000


@pytest.mark.parametrize(
    "line, flags",
    [
        ("report_to: tensorboard", "--report-to none"),
        ("early_stopping_patience: 2", "--early-stopping-patience none"),
        ("lr_schedule: {name: cosine_decay, arguments: [1e-4, 10]}", "--lr-schedule null"),
        ("lora_parameters: {rank: 4}", "--lora-parameters {}"),
        ("hf_dataset: {path: sums}", "--hf-dataset false"),
    ],
)
def test_an_empty_flag_beats_the_file(line, flags, settings_of):
    assert settings_of(f"train: true\n{line}", *flags.split()) == settings_of("train: true")


@pytest.mark.parametrize("empty", ["null", "{}"])
def test_an_empty_flag_ends_a_resumed_runs_schedule_only_beside_a_learning_rate(empty):
    run = {"lr_schedule": {"name": "cosine_decay", "arguments": [1e-4, 10]}}
    flags = ["--resume", "--lr-schedule", empty]
    with pytest.raises(ValueError, match="give --learning-rate too"):
        complete(given_by(flags), run)
    assert complete(given_by([*flags, "--learning-rate", "1e-3"]), run).lr_schedule is None


def test_none_turns_off_a_resumed_runs_reports_and_early_stopping():
    run = {"report_to": "tensorboard", "early_stopping_patience": 2}
    given = given_by(["--resume", "--report-to", "none", "--early-stopping-patience", "none"])
    settings = complete(given, run)
    assert settings.report_to is None and settings.early_stopping_patience is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_have_tabs_and_escapes(encoding, settings_of):
    text = json.dumps(yaml.safe_load(CLEAN) | {"data": "\N{ROCKET}"}, indent="\t")
    expected = settings_of(CLEAN + "data: \N{ROCKET}")
    assert settings_of(text.encode(encoding), file="c.json") == expected


@pytest.mark.parametrize(
    "source, file, message",
    [
        (CLEAN.encode("utf-16-le"), "c.yaml", "Save it as UTF-8"),
        ("data: café\n".encode("cp1252"), "c.yaml", "Save it as UTF-8"),
        ('{"data": "café"}'.encode("cp1252"), "c.json", "Save it as UTF-8"),
        ('{"iters": 1, "iters": 2}', "c.json", "repeats the key 'iters'"),
        ('// mine\n{"iters": 1}', "c.json", "at '// mine"),
        ("[" * 5000 + "]" * 5000, "c.json", "over 128 levels"),
        ("# iters: 1", "c.yaml", "has no settings"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(source, file, message, settings_of):
    with pytest.raises(BuildError, match=message):
        settings_of(source, file=file)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("lora_r: 8\nlora_alpha: 16", "lora_parameters: {rank: 8, scale: 2}"),
        ("lora_rank: 4\nlora_dropout: 0.1", "lora_parameters: {rank: 4, dropout: 0.1}"),
        ("lora_parameters: {alpha: 16}", "lora_parameters: {scale: 2}"),
        ("lora_parameters: {r: 32, lora_alpha: 16}", "lora_parameters: {rank: 32, scale: 0.5}"),
        ("lora_alpha: 8\nlora_parameters: {rank: 2}", "lora_parameters: {rank: 2, scale: 4}"),
        ("lora_layers: 4\nuse_dora: true", "num_layers: 4\nfine_tune_type: dora"),
        ("num_train_epochs: 2\noutput_dir: x", "epochs: 2\nadapter_path: x"),
    ],
)
def test_other_trainers_keys_are_applied(theirs, ours, settings_of):
    assert settings_of(theirs, "--train") == settings_of(ours, "--train")


def test_our_own_key_wins_and_that_is_printed(settings_of, capsys):
    config = "lora_layers: 4\nnum_layers: 2\nlora_parameters: {rank: 8, alpha: 16, scale: 10}"
    settings = settings_of(config, "--train")
    assert (settings.num_layers, settings.lora_parameters["scale"]) == (2, 10)
    assert capsys.readouterr().out.splitlines() == [
        "Using num_layers 2, and not lora_layers.",
        "Using lora_parameters.scale 10, and not alpha / rank, 2.",
    ]


def test_mlx_lms_own_configs_run(settings_of):
    """One is as a run saves it. The other has every key of its example, and its schedule."""
    saved = json.dumps(CONFIG_DEFAULTS | {"train": True, "config": "earlier.yaml"})
    assert settings_of(saved, file="adapter_config.json").lora_parameters["scale"] == 20
    schedule = {"name": "cosine_decay", "warmup": 100, "arguments": [3e-4, 1000, 1e-7]}
    example = yaml.dump(CONFIG_DEFAULTS | {"train": True, "lr_schedule": schedule})
    learning_rates.check_length(settings := settings_of(example), is_resumed=False)
    assert float(learning_rates.learning_rate(settings)(100)) == pytest.approx(3e-4)


SCHEDULE = "lr_schedule: {name: cosine_decay, arguments: [3e-4, 900], warmup: 100}\n"


@pytest.mark.parametrize(
    "config, key, value, reason",
    [
        ("train: true\n" + SCHEDULE, "learning_rate", 1e-4, "with a peak of 0.0003"),
        ("train: true\nfine_tune_type: full\n", "lora_parameters", "{rank: 2}", "no adapters"),
        ("train: true\nhf_dataset: {path: a}\n", "data", "mine", "hf_dataset names"),
        ("test: true\n", "resume_adapter_file", "a.safetensors", "from adapter_path"),
        ("train: true\n", "project_name", "mine", "no service"),
    ],
)
def test_an_overruled_flag_is_refused_and_such_a_key_is_named(
    config, key, value, reason, settings_of, capsys
):
    with pytest.raises(BuildError, match=f"would do nothing, since .*{reason}"):
        settings_of(config, "--" + key.replace("_", "-"), value)
    settings_of(f"{config}{key}: {value}")
    assert f"Not using the config's {key}" in capsys.readouterr().out


def test_a_learning_rate_may_repeat_the_schedules_peak(settings_of):
    assert settings_of(SCHEDULE, "--train", "--learning-rate", 3e-4).lr_schedule


@pytest.mark.parametrize(
    "config, length",
    [
        ("lr_schedule: {name: cosine_decay, arguments: [1e-5, 1000]}", 1000),
        ("lr_schedule: {name: cosine_decay, arguments: [1e-5, 1000], warmup: 100}", 1101),
        ("lr_schedule: {name: warmup_cosine, peak: 1, warmup_steps: 9, total_steps: 800}", 800),
        ("lr_schedule: {name: piecewise, values: [2, 1], boundaries: [500]}", 500),
        ("warmup_steps: 300", 300),
    ],
)
def test_a_schedule_that_counts_iterations_is_refused(config, length, settings_of):
    learning_rates.check_length(settings_of(config, "--train"), is_resumed=False)
    accumulated = ("--train", "--grad-accumulation-steps", 4)
    numbers = f"takes {length} updates, but the run has only 250.* --iters {4 * length}"
    with pytest.raises(BuildError, match=numbers):
        learning_rates.check_length(settings_of(config, *accumulated), is_resumed=False)
    advised = settings_of(config, *accumulated, "--iters", 4 * length)
    learning_rates.check_length(advised, is_resumed=False)
    with pytest.warns(match="the run has only 2"):  # a short trial
        learning_rates.check_length(settings_of(config, *accumulated, "--iters", 8), False)


def test_a_schedule_is_checked_against_the_length_that_epochs_give(home, capsys):
    flags = ["--model", home / "model", "--data", home / "data", "--show-data", 0, "--plan"]
    flags += ["--lr-scheduler-type", "warmup_stable_decay", "--num-layers", 1]
    flags += ["--lr-scheduler-kwargs", "{num_decay_steps: 1500}"]
    assert ours(*flags, "--epochs", 1000) == 0
    assert re.search("for 3,000 iterations.*Peak", capsys.readouterr().out, re.DOTALL)


def test_iters_and_epochs_replace_each_other(settings_of):
    assert settings_of("epochs: 2", "--train", "--iters", 5).epochs is None
    assert settings_of("iters: 5", "--train", "--epochs", 2).epochs == 2
    saved = json.dumps({"mlx_optim_run": 2, "train": True, "iters": 5, "epochs": 2})
    assert settings_of(saved, file="c.json").epochs == 2
    assert complete({"resume": True, "iters": 5}, {"iters": 5, "epochs": 2}).epochs is None


@pytest.mark.parametrize("typed, updates", [("0.1", 5), ("0.11", 6), ("1.0", 1), ("7", 7)])
def test_warmup_steps_below_one_are_a_share_of_the_updates(typed, updates, settings_of):
    config = f"{CLEAN}iters: 100\ngrad_accumulation_steps: 2\nwarmup_steps: {typed}"
    schedule = learning_rates.learning_rate(settings_of(config))
    expected = [1e-4 * min(step / updates, 1) for step in range(9)]
    assert [float(schedule(step)) for step in range(9)] == pytest.approx(expected)


@pytest.mark.parametrize("flags", [[], ["--no-chunked-loss", "--optimizer", "lion"]])
def test_a_runs_own_config_repeats_it(flags, train, tmp_path, capsys):
    first = train("first", "--iters", 2, "--warmup-steps", 0.5, "--overwrite", *flags)
    config = first / "adapter_config.json"
    assert given_by(["-c", str(config)])["chunked_loss"] == (not flags)
    assert ours("-c", config, "--adapter-path", tmp_path / "again") == 0
    assert_same_run(tmp_path / "again", first)
    assert ours("-c", config) == 2
    assert "already holds a run" in capsys.readouterr().err


class Halved(ASGD):
    @classmethod
    def average(cls, p, s, o):
        return p / 2


def test_a_users_own_average_is_saved(train):
    flags = ("--iters", 2, "--val-batches", 0, "--optimizer")
    own = train("own", *flags, f"{__name__}.Halved")
    raw = own / "raw.safetensors"
    assert cli.main(["export", str(own / "checkpoint.safetensors"), str(raw), "--no-averaged"]) == 0
    assert_identical(adapters_of(own), {name: x / 2 for name, x in mx.load(str(raw)).items()})


def test_quantized_layers_cannot_be_trained_in_full(train, tmp_path, capsys):
    flags = ("--model", write_model(tmp_path / "quantized", bits=4), "--fine-tune-type", "full")
    assert not train("run", *flags, status=2).exists()
    assert "which is quantized. Use lora or dora" in capsys.readouterr().err


@pytest.fixture
def refusal(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mlx_lm, "load", lambda *_, **__: pytest.fail("The model was loaded."))

    def run(*flags):
        words = ["--data", home / "data", "--train", "--adapter-path", tmp_path / "run", *flags]
        assert ours(*words) == 2
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "config, message",
    [
        ("learning_rte: 1", "c.yaml: There is no key 'learning_rte'. Did you mean 'learning_rate'"),
        ("itres: 1", "Did you mean 'iters'"),
        ("lora_parameters: {rank: 1, scale: 1, dropout: 0, key: [a]}", "Did you mean 'keys'"),
        ("mlx_optim_run: 99", "A newer mlx_optim"),
        ("warmup_steps: 1.5", "warmup_steps must be an integer"),
        ("iters: 1\niters: 2", "it repeats the key 'iters'"),
        ("ema_decay: 0\nema-decay: 0.5", "ema_decay is given twice"),
        ("iters: [1", "is not valid YAML"),
        ("iters:\xa01\nseed: 2", "It holds a no-break space"),
        ("lr_schedule: {arguments: [1, 2]}", "lr_schedule needs a name"),
        ("lr_schedule: {name: linear, peak: 1, warmup: 2}", "Did you mean 'warmup_steps'"),
        ("- iters", "must be keys with values"),
        ("iters: 1,000", "iters must be an integer"),
        ("learning_rate: -1", "learning_rate must be a number in [0"),
        ("mask_prompt: maybe", "mask_prompt must be true or false"),
        ("fine_tune_type: qlora", "Did you mean 'lora'"),
        ("precision: int9", "Did you mean 'int8'"),
        ("clear_cache_threshold: 2 TB", "a size such as"),
        ("memory_limit: 12", "needs a unit, as in 12GB"),
        ("memory_limit: 0GB", "a size such as 12GB"),
        ("chunked_loss: true\nno_chunked_loss: true", "chunked_loss is given twice"),
        ("seed: 5000000000", "in [0, 4294967295]"),
        ("report_to: wanb", "Did you mean 'wandb'"),
        ("optimizer: muon_with_adam", "Did you mean 'muon_with_adamw'"),
        ("optimizer_config: {adamm: {eps: 1}}", "Did you mean 'adam'"),
        ("optimizer_config: {adam: {beta: [0.9, 0.9]}}", "Did you mean 'betas'"),
        ("optimizer_config: {betas: [0.9, 1]}", "betas[1] must be a number"),
        ("optimizer_config: {lr: 1}", "Move lr out of optimizer_config"),
        ("optimizer: muon_with_adamw\noptimizer_config: {presision: int8}", "'precision'"),
        ("optimizer: lbfgs\nema_decay: 0.5", "LBFGS searches on each batch"),
        ("lora_parameters: {rnak: 4}", "Did you mean 'rank'"),
        ("lora_r: 4\nlora_rank: 8", "lora_r and lora_rank mean the same, but differ"),
        ("lora_alpha: high", "alpha must be a number"),
        ("remarks: mine\nmax_steps: 9", "'remarks'. Remove it, or make it a comment. There is no"),
        ("lora_parameters: {target_modules: [q_proj]}", "Use lora_parameters.keys"),
        ("config: base.yaml", "cannot include another"),
        ("iters: 1\nepochs: 1", "either iters or epochs"),
        ("num_layers: 0", "at least 1, or -1 for all"),
        ("model: 1.10", "Put it in quotes"),
        ("shard_weights: true", "needs several processes"),
        ("grad_accumulation_steps: 2000000000", "an integer in [1, 100000]"),
        ("optimizer_config: {sgd: {momentum: 0.9}}", "for sgd, but the optimizer is adam"),
        ("optimizer_config: {eps: 1, adamw: {weight_decay: 1}}", "for adamw, but the optimizer"),
        ("optimizer_config: {eps: 1, adam: {eps: 2}}", "eps both alone and under adam"),
        ("optimizer_config: {eps: 1, muon: true}", "no option 'muon'"),
        ("lr_schedule: {name: constant, arguments: [1], x: 2}", "no option 'x'"),
        (
            "lr_schedule: {name: constant, arguments: [1]}\nwarmup_steps: 5",
            "leave out warmup_steps",
        ),
        ("lora_parameters: {dropout: 1}", "lora_parameters.dropout must be"),
        ("lora_plus_ratio: 16\nfine_tune_type: full", "needs LoRA or DoRA"),
        ("lr_schedule: cosine", "use lr_scheduler_type"),
        ("lr_schedule: {name: cosine_decy, arguments: [1, 2]}", "Did you mean 'cosine_decay'"),
        ("lr_schedule: {name: cosine_decay, arguments: [1]}", "decay_steps"),
        ("lr_schedule: {name: cosine_decay, warmup: 1}", "a list of cosine_decay's init,"),
        ("lr_schedule: {name: cosine_decay, arguments: [1, 2], warmpu: 1}", "mean 'warmup'"),
        ("lr_schedule: {name: cosine_decay, init: 1, decay_step: 2}", "mean 'decay_steps'"),
        ("lr_schedule: {name: constant, value: 1}\nwarmup_steps: 5", "leave out warmup_steps"),
        ("lr_scheduler_type: cosin", "Did you mean 'cosine'"),
        ("lr_scheduler_type: constant\nwarmup_steps: 5", "use constant_with_warmup"),
        ("warmup_steps: 5\nwarmup_ratio: 0.1", "either warmup_steps or warmup_ratio"),
        ("hf_dataset: {path: a, train_spilt: b}", "Did you mean 'train_split'"),
        ("resume_adapter_file: nowhere", "'nowhere', which is not a file"),
        ("{batch_size: 7, batches: mlx_lm}", "valid.jsonl has 6 rows, too few for a batch of 7"),
    ],
)
def test_a_bad_config_is_named(config, message, refusal, tmp_path):
    (tmp_path / "c.yaml").write_text(config, "utf-8")
    assert message in refusal("-c", tmp_path / "c.yaml")


def _bomb(template):
    levels = (f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}" for n in range(40))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels) + "\niters: *a40"


HUGE = {
    "deep": ("iters: " + "[" * 5000 + "]" * 5000, "over 128 levels"),
    "deep JSON": ('{"a": ' * 5000 + "1" + "}" * 5000, "over 128 levels"),
    "deep by aliases": (_bomb("[[[[[[@]]]]]]"), "over 128 levels"),
    "within itself": ("iters: &a [*a, *a]", "over 128 levels"),
    "aliases": (_bomb("[@, @, @]"), "5,000 keys and values"),
    "merges": (_bomb("{<<: [@, @]}"), "5,000 keys and values"),
    "long aliases": (f"a: &a {'x' * 9000}\niters: [{'*a,' * 99}]", "100,000 characters"),
    "many keys": ("".join(f"k{n}: 1\n" for n in range(100_000)), "100,000 bytes"),
    "long value": (f"iters: [{'word, ' * 999}]", "iters must be an integer"),
}


@pytest.mark.parametrize("config, message", HUGE.values(), ids=list(HUGE))
def test_a_huge_config_gets_a_short_refusal(config, message, refusal, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    error = refusal("-c", tmp_path / "c.yaml")
    assert message in error and len(error) < 1000


def test_bad_flags_are_named(refusal, home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mlx_optim.cli.lora.data.find_spec", lambda name: None)
    assert ours("--resume", "--adapter-path", tmp_path / "mistyped") == 2
    assert "There is no run in" in capsys.readouterr().err
    assert "Did you mean '--max-grad-norm'" in refusal("--max-gradnorm=1")
    assert "Did you mean '--lora-parameters'" in refusal("--lora-rank", 4)
    assert "ambiguous option: --lr-s=\\x1b" in refusal("--lr-s=\x1b")
    assert "No such file" in refusal("-c", tmp_path / "missing.yaml")
    assert "train.jsonl is missing or empty" in refusal("--data", tmp_path)
    assert "is a file" in refusal("--data", home / "data/train.jsonl")
    assert "There is no folder" in refusal("--data", tmp_path / "missing")
    assert ours("--data", home / "data") == 2
    assert "Add --train, --resume or --test" in capsys.readouterr().err


@pytest.mark.parametrize("line, message", [("{'a': 1}", " as JSON"), ("[]", ". It is not an")])
def test_a_bad_line_of_data_is_named(line, message, refusal, tmp_path):
    (tmp_path / "train.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    assert re.search(f"line 3 of .*train.jsonl{message}", refusal("--data", tmp_path))


def test_what_only_the_model_can_tell_is_named_too(train, tmp_path, capsys):
    def error(*flags):
        assert not train("run", *flags, status=2).exists()
        return capsys.readouterr().err

    assert "Cannot load the model" in error("--model", tmp_path)
    other = train("other", "--iters", 0, "--lora-parameters", "{rank: 2}") / "adapters.safetensors"
    assert "but this run as" in error("--resume-adapter-file", other)
    other.with_name("adapter_config.json").write_text("{}")
    assert "'num_layers'" in error("--no-train", "--test", "--adapter-path", other.parent)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("--lora-parameters", "{keys: [mlp.up_proj, q_proj]}", "Did you mean 'self_attn.q_proj'"),
        ("--lr-schedule", "{name: cosine_decay, arguments: [1e-2, 9]}", "or use --iters 27"),
    ],
)
def test_a_layer_or_a_length_that_the_run_lacks_is_refused(key, value, message, train, capsys):
    assert not train("run", key, value, "--grad-accumulation-steps", 3, status=2).exists()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind, layers", [("full", range(17)), ("lora", range(1, 17))])
def test_the_default_layers_of_a_deep_model(kind, layers):
    model = llama.Model(llama.ModelArgs.from_dict(CONFIG | {"num_hidden_layers": 17}))
    settings = complete({"train": True, "fine_tune_type": kind})
    models.adapt(model, models.with_layers_checked(model, settings, is_default=True))
    assert {int(name.split(".")[2]) for name in trainable(model)} == set(layers)


def test_a_shallow_model_needs_no_num_layers(home, tmp_path):
    flags = ("--model", home / "model", "--data", home / "data", "--adapter-path", tmp_path)
    assert ours(*flags, "--train", "--iters", 0) == 0
    model, _ = mlx_lm.load(home / "model", adapter_path=tmp_path)
    assert all("lora_a" in layer.mlp.up_proj for layer in model.layers)


@pytest.mark.parametrize(
    "earlier",
    [("--fine-tune-type", "full"), ("--num-layers", 2), ("--lora-parameters", "{scale: 2}")],
)
def test_a_start_that_would_give_another_model_is_refused(earlier, train, capsys):
    start = train("first", "--iters", 0, *earlier) / "adapters.safetensors"
    assert not train("second", "--resume-adapter-file", start, status=2).exists()
    assert "would give another model" in capsys.readouterr().err


def test_a_resumed_run_takes_no_other_starting_weights(train, capsys):
    start = train("run", "--iters", 0) / "adapters.safetensors"
    train("run", "--resume", "--resume-adapter-file", start, status=2)
    assert "resumes from its checkpoint" in capsys.readouterr().err


@pytest.fixture
def edited_run(tmp_path, monkeypatch):
    """`edited_run(**keys)` edits the config of an earlier release's run, and resumes it."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/fine_tunes", tmp_path / "runs"))
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)
    saved = json.loads((file := tmp_path / "runs/layout1/adapter_config.json").read_text())

    def resume(**keys):
        file.write_text(json.dumps(saved | keys))
        return ours("--resume", "--adapter-path", file.parent)

    return resume


def test_a_runs_edited_config_is_checked_like_any_other(edited_run, tmp_path, capsys):
    for key, value in [("iters", "many"), ("grad_accumulation_steps", 2 * 10**9), ("itres", 6)]:
        assert edited_run(**{key: value}) == 2
        assert re.search(f"adapter_config.json: .*{key}", capsys.readouterr().err)
    assert edited_run(iters="6", batch_size="2") == 0
    assert_close(adapters_of(tmp_path / "runs/layout1"), mx.load("layout1-finished.safetensors"))


def test_an_edited_config_cannot_change_what_is_fixed(train, capsys):
    file = (folder := train("run", "--iters", 0)) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": 5}))
    assert ours("--resume", "--adapter-path", folder) == 2
    assert "started with seed 0" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:The file was saved with lr")  # only the config is edited
def test_a_run_resumes_without_what_its_release_ignored(edited_run, tmp_path, capsys):
    lora = {"rank": 2, "dropout": 0.1, "scale": 20.0, "keys": ["mlp.up_proj", "misspelt"]}
    schedule = {"name": "constant", "arguments": [1e-3]}
    ignored = {"learning_rate": 0.5, "warmup_steps": 5, "lora_parameters": lora}
    assert edited_run(iters=6, lr_schedule=schedule, **ignored) == 0
    assert "Changed" not in capsys.readouterr().out
    assert_close(adapters_of(tmp_path / "runs/layout1"), mx.load("layout1-finished.safetensors"))


def test_the_manuals_tables_are_current_and_its_configs_valid(settings_of):
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("fine-tuning", "commands"))
    assert generate_keys.tables() in page, "Run python -m tools.generate_keys"
    for config in re.findall(r"^```yaml\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE):
        optimizers.build(settings_of(config, "--train"), {})
