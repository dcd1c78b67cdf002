"""A config as people type it gives the same settings, or a message before the model loads."""

import json
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest

from mlx_optim import ASGD, cli
from mlx_optim.cli.lora import learning_rates, optimizers, parsing
from mlx_optim.cli.lora.keys import KEYS
from mlx_optim.cli.lora.parsing import given_by
from mlx_optim.cli.lora.settings import complete
from support import assert_identical
from tiny_lm import ROOT, adapters_of, assert_same_run, ours, sums, write_data, write_model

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
    def read(config, *flags):
        (tmp_path / "c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        return complete(given_by(["-c", str(tmp_path / "c.yaml"), *flags]))

    return read


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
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


def test_each_abbreviation_that_a_release_took_means_the_same():
    released = (Path(__file__).parents[1] / "data/lora-flags-released.txt").read_text().split()
    now = parsing._parser()._option_string_actions
    for flag in released:
        for short in (flag[:end] for end in range(3, len(flag))):
            if [x for x in released if x.startswith(short)] == [flag]:
                whole = parsing._ABBREVIATIONS.get(short, short)
                assert whole == flag or [x for x in now if x.startswith(whole)] == [flag], short
    assert given_by(["--tra", "--batch=2"]) == {"train": True, "batch_size": 2}


def test_a_flag_for_how_to_start_beats_the_files(settings_of):
    assert not settings_of(CLEAN + "overwrite: true", "--resume-from", "4").overwrite
    assert settings_of(CLEAN + "resume_from: 4", "--resume").resume_from is None


def test_a_flag_beats_the_file_and_its_absence_does_not(settings_of):
    config = CLEAN + "trust_remote_code: true\nskip_nonfinite: true\noverwrite: true"
    settings = settings_of(config, "--batch-size", "8", "--no-skip-nonfinite", "--resume")
    assert (settings.batch_size, settings.skip_nonfinite, settings.overwrite) == (8, False, False)
    assert settings.trust_remote_code and settings.clear_cache_threshold == 1_500_000_000


@pytest.mark.parametrize(
    "config, message",
    [
        ("optimizer_config: {sgd: {momentum: 0.9}}", "for sgd, but the optimizer is adam"),
        ("lora_parameters: {alpha: 16, scale: 2}", "alpha does nothing"),
        ("lr_schedule: {name: constant, arguments: [1]}\nwarmup_steps: 5", "nothing: warmup_steps"),
        ("warmup_steps: 1001", "takes 1001 updates, but the run has only 1000"),
        ("warmup_steps: 300\ngrad_accumulation_steps: 4", "the run has only 250"),
        ("lr_schedule: {name: constant, arguments: [1], warmup: 2000}", "takes 2000 updates"),
        ("lr_schedule: {name: constant_with_warmup, peak: 1, warmup_steps: 2000}", "takes 2000"),
    ],
)
def test_what_mlx_lm_ignores_is_warned_of(config, message, settings_of):
    with pytest.warns(UserWarning, match=message):
        optimizers.build(settings_of(config, "--train"), {})


def test_keys_that_mlx_lm_ignores_are_listed_in_one_warning(settings_of):
    schedule = "lr_schedule: {name: constant, arguments: [1]}\n"
    config = (
        (CLEAN + schedule).replace("rank: 4", "rank: 4, bias: none").replace("[1]", "[1], x: 2")
    )
    with pytest.warns(UserWarning) as caught:
        settings = settings_of(config + "lora_layers: 4\ndescription: mine\nwandb:\nmax_seq_len: 9")
    assert settings == settings_of(CLEAN + schedule + "hf_dataset: false")
    (warning,) = caught
    assert str(warning.message).endswith(
        "do nothing: lora_layers (use num_layers), description, max_seq_len (use max_seq_length), "
        "lora_parameters.bias, lr_schedule.x."
    )


def test_a_key_that_only_we_read_is_pointed_out(settings_of):
    with pytest.warns(UserWarning, match="max-seq-length as max_seq_length, Seed as seed. mlx-lm"):
        settings = settings_of(CLEAN + "max-seq-length: 512\nSeed: 3\nmax-grad-norm: 2")
    assert (settings.max_seq_length, settings.seed, settings.max_grad_norm) == (512, 3, 2)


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
    if flags:  # as the release before these keys wrote it
        saved = json.loads(config.read_text())
        config.write_text(json.dumps({k: x for k, x in saved.items() if k != "chunked_loss"}))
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
    assert cli.main(["export", str(own / "checkpoint.safetensors"), str(raw)]) == 0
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
        ("iters: 1\niters: 2", "line 2 repeats the key 'iters'"),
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
        ("seed: 5000000000", "below 2**32"),
        ("report_to: wanb", "Did you mean 'wandb'"),
        ("optimizer: muon_with_adam", "Did you mean 'muon_with_adamw'"),
        ("optimizer_config: {adamm: {eps: 1}}", "Did you mean 'adam'"),
        ("optimizer_config: {adam: {beta: [0.9, 0.9]}}", "Did you mean 'betas'"),
        ("optimizer_config: {betas: [0.9, 1]}", "betas[1] must be a number"),
        ("optimizer_config: {lr: 1}", "Move lr out of optimizer_config"),
        ("optimizer: muon_with_adamw\noptimizer_config: {presision: int8}", "'precision'"),
        ("optimizer: lbfgs\nema_decay: 0.5", "LBFGS evaluates each batch several times"),
        ("lora_parameters: {rnak: 4}", "Did you mean 'rank'"),
        ("lora_parameters: {alpha: 16}", "Set scale to alpha / rank"),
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
        ("batch_size: 7", "valid.jsonl has 6 examples, too few for a batch of 7"),
    ],
)
def test_a_bad_config_is_named(config, message, refusal, tmp_path):
    (tmp_path / "c.yaml").write_text(config, "utf-8")
    assert message in refusal("-c", tmp_path / "c.yaml")


def _bomb(template):
    levels = (f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}" for n in range(40))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels) + "\niters: *a40"


HUGE = {
    "deep": ("iters: " + "[" * 5000 + "]" * 5000, "more than 64 levels"),
    "deep JSON": ('{"a": ' * 5000 + "1" + "}" * 5000, "more than 64 levels"),
    "deep by aliases": (_bomb("[[[@]]]"), "more than 64 levels"),
    "within itself": ("iters: &a [*a, *a]", "more than 64 levels"),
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
    assert "No such file" in refusal("-c", tmp_path / "missing.yaml")
    assert "train.jsonl is missing or empty" in refusal("--data", tmp_path)
    assert "is a file" in refusal("--data", home / "data/train.jsonl")
    assert "There is no folder" in refusal("--data", tmp_path / "missing")
    assert ours("--data", home / "data") == 2
    assert "Add --train, --resume or --test" in capsys.readouterr().err


@pytest.mark.parametrize("line, message", [("{'a': 1}", "is not JSON"), ("[]", "is not an object")])
def test_a_bad_line_of_data_is_named(line, message, refusal, tmp_path):
    (tmp_path / "train.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    assert re.search(f"Line 3 of .*train.jsonl {message}", refusal("--data", tmp_path))


def test_data_from_windows_gives_the_same_run(train, tmp_path):
    file = write_data(tmp_path / "windows") / "train.jsonl"
    file.write_bytes(file.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert_same_run(train("typed", "--data", file.parent), train("clean"))


def test_what_only_the_model_can_tell_is_named_too(train, tmp_path, capsys):
    def error(*flags):
        assert not train("run", *flags, status=2).exists()
        return capsys.readouterr().err

    uneven = write_data(tmp_path / "uneven", train=[*sums(range(2)), {"prompt": "1"}])
    assert "Example 3 of the train set has no 'completion'" in error("--data", uneven)
    unknown = write_data(tmp_path / "unknown", train=[{"question": "1"}] * 2)
    assert "Unsupported data format" in error("--data", unknown)
    assert "Cannot load the model" in error("--model", tmp_path)
    with pytest.warns(UserWarning, match="Did you mean 'mlp.up_proj'"):
        assert "Nothing would be trained" in error("--lora-parameters", "{keys: [mlp.up]}")
    other = train("other", "--iters", 0, "--lora-parameters", "{rank: 2}") / "adapters.safetensors"
    assert "but this run as" in error("--resume-adapter-file", other)


def test_the_manual_has_every_key_that_is_added_and_its_config_is_valid(settings_of):
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("fine-tuning", "commands"))
    assert [name for name, key in KEYS.items() if key.help and f"`{name}`" not in page] == []
    for config in re.findall(r"^```yaml\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE):
        optimizers.build(settings_of(config, "--train"), {})
