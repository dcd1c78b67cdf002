"""Which rows and tokens are trained on. The tiny model's tokens are characters."""

import json
import math
import string
import sys
from collections import Counter
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from benchmarks import batching
from mlx_optim import checkpoint
from mlx_optim.cli.lora import data
from mlx_optim.cli.lora.batches import Batches
from mlx_optim.cli.lora.data import Split, rows_in
from mlx_optim.cli.lora.examples import as_shown, tokenized
from mlx_optim.cli.lora.rules import complete
from mlx_optim.errors import BuildError
from support import assert_close
from tiny_lm import (
    TEMPLATE,
    adapters_of,
    assert_same_run,
    figures,
    log_of,
    ours,
    sums,
    write_data,
    write_model,
)

pytestmark = pytest.mark.usefixtures("planned_once")

MIXED = [
    {"text": letter * (90 if at % 4 == 1 else 3 + at)} for at, letter in enumerate("abcdefghijk")
]
LONG_PROMPT = {"prompt": "x" * 40, "completion": "y"}


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]}


@pytest.fixture(scope="module")
def loaded(home):
    return mlx_lm.load(str(home / "model"))


@pytest.fixture
def batches_of(loaded, monkeypatch):
    def build(rows, template=TEMPLATE, **given):
        monkeypatch.setattr(loaded[1]._tokenizer, "chat_template", template)
        settings = complete({"train": True, "val_batches": 0, "batch_size": 1} | given)
        split = Split()
        for number, row in enumerate(rows, start=1):
            split.add(f"line {number}", row, settings)
        examples, _ = tokenized({"train": split}, loaded[1], settings, None)
        return Batches(examples["train"], settings)

    return build


def reports_of(folder):
    return [record for record in log_of(folder) if "train_loss" in record]


def trained_text(batch):
    """The runs of targets of the batch's first row."""
    tokens, spans = (array[0].tolist() for array in batch.arrays)
    text = "".join(string.printable[token] for token in tokens)
    return [text[first : last + 1] for first, last in zip(spans[::2], spans[1::2])]


def reference_loss(model, pieces):
    """The mean over the targets, with each text taken by itself."""
    losses = []
    for text, is_target in pieces:
        tokens = [string.printable.index(letter) for letter in text]
        logits = np.array(model(mx.array([tokens[:-1]]))[0], np.float64)
        each = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), tokens[1:]]
        losses += each[np.array(is_target[1:], bool)].tolist()
    return np.mean(losses)


THINKING = TEMPLATE.replace("a:{%", "a:<think></think>{%")
LAST_THINKS = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if loop.last and m.role == 'assistant' %}<hm>{% endif %}{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MOVES_SYSTEM = (
    "{% set question = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages[1:] %}{{ m.role[0] }}:"
    "{% if m is sameas question %}{{ messages[0].content }}{% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
ENDS_THE_CHAT = TEMPLATE.replace("a:{%", "a:{% else %}${%")


@pytest.mark.parametrize("template", [TEMPLATE, THINKING, MOVES_SYSTEM])
def test_a_masked_prompt_leaves_the_whole_answer(template, batches_of):
    rows = [chat("s:be brief", "u:why", "a:because it is so")]
    for order, ending in {"by_length": "\f", "mlx_lm": "0"}.items():  # EOS, or a token of padding
        batch = batches_of(rows, template, mask_prompt=True, batches=order).take()
        assert trained_text(batch) == [f"because it is so;{ending}"]


@pytest.mark.parametrize("order", ["mlx_lm", "by_length"])
@pytest.mark.parametrize(
    "template, last",
    [
        (TEMPLATE, "done;"),
        (THINKING, "done;"),
        (LAST_THINKS, "<hm>done;"),
        (MOVES_SYSTEM, "done;"),
        (ENDS_THE_CHAT, "done;$"),
    ],
)
def test_every_assistant_turn_is_trained_and_nothing_else(order, template, last, batches_of):
    rows = [chat("s:rules", "u:go", "a:ok", "u:go", "a:ok", "u:go", "t:result", "a:done")]
    batch = batches_of(rows, template, assistant_only=True, batches=order, add_eos=False).take()
    assert trained_text(batch) == ["ok;", "ok;", last]


def test_assistant_turns_may_open_a_chat_and_be_cut(batches_of):
    rows = [chat("a:hello", "u:hi", "a:welcome", "u:bye", "a:lost")]
    batch = batches_of(rows, assistant_only=True, mask_prompt=True, max_seq_length=18).take()
    assert trained_text(batch) == ["hello;\f", "we"]
    assert trained_text(batches_of(sums([2]), assistant_only=True).take()) == ["is 4;\f"]
    with pytest.raises(BuildError, match=r"line 1\. It is plain text"):
        batches_of(MIXED, assistant_only=True)
    with pytest.raises(BuildError, match="has no assistant turn"):
        batches_of([chat("u:anyone")], assistant_only=True)


def test_by_length_has_no_padding_among_its_targets(batches_of, capsys):
    batch = batches_of([{"text": ""}, {"text": "abcd"}], batch_size=4).take()
    assert (trained_text(batch), batch.size, batch.rows) == (["bcd\f"], 4, [1])
    assert "Left out, with nothing to learn: line 1 " in capsys.readouterr().out


def test_by_length_takes_every_row_once_an_epoch_with_little_padding(batches_of):
    batches = batches_of(MIXED, batch_size=4)
    epochs = [[batches.take() for _ in range(3)] for _ in range(3)]
    for epoch in epochs:
        assert sorted(chain(*(batch.rows for batch in epoch))) == list(range(11))
        assert sorted(batch.arrays[0].shape for batch in epoch) == [(3, 97), (4, 33), (4, 33)]
    assert len({frozenset(batch.rows) for batch in chain(*epochs)}) > 3


@pytest.mark.parametrize("order", ["mlx_lm", "by_length"])
def test_other_batch_sizes_finish_the_epoch_with_the_unseen_rows(order, batches_of):
    def resumed(batches, size):
        later = Batches(batches._examples, replace(batches._settings, batch_size=size))
        later.load_state_dict(json.loads(json.dumps(batches.state_dict())))
        return later

    batches, seen = batches_of(sums(range(24)), batches=order, batch_size=4), []
    for count, size in ((3, 2), (3, 3), (1, 3), (1, 6)):
        seen += [row for _ in range(count) for row in batches.take().rows]
        batches = resumed(batches, size)
    assert sorted(seen) == list(range(24))
    again = resumed(batches, 6)
    following = [batches.take().rows for _ in range(8)]
    assert following == [again.take().rows for _ in range(8)]
    assert Counter(chain(*following)) == dict.fromkeys(range(24), 2)


@pytest.mark.parametrize("size, steps", [(2, 4), (1, 8)])
@pytest.mark.once
def test_accumulated_batches_are_one_large_batch(size, steps, train, tmp_path):
    flags = ("--data", write_data(tmp_path / "mixed", train=MIXED, valid=[]), "--optimizer", "sgd")
    large = train("large", *flags, "--batch-size", 8, "--iters", 3)
    sizes = ("--batch-size", size, "--grad-accumulation-steps", steps, "--iters", 3 * steps)
    small = train("small", *flags, *sizes)
    assert reports_of(small)[-1]["trained_tokens"] == reports_of(large)[-1]["trained_tokens"]
    for name, expected in adapters_of(large).items():
        np.testing.assert_allclose(adapters_of(small)[name], expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("order", ["by_length", "mlx_lm"])
def test_micro_batches_change_neither_the_update_nor_the_log(order, train, tmp_path):
    rows = [{"text": ""}, *MIXED]
    flags = ("--data", write_data(tmp_path / "mixed", train=rows, valid=rows), "--iters", 4)
    flags += ("--batches", order, "--batch-size", 4, "--grad-accumulation-steps", 2)
    whole = train("whole", *flags, "--optimizer", "sgd")
    for size in (1, 3):
        split = train(f"by {size}", *flags, "--optimizer", "sgd", "--micro-batch-size", size)
        assert figures(log_of(split)) == pytest.approx(figures(log_of(whole)), rel=1e-5)
        assert_close(adapters_of(split), adapters_of(whole))


def test_a_short_batch_has_the_same_float32_sums_as_another_ranks_longer_one(batches_of):
    batch = batches_of(sums([1]), batch_size=2, micro_batch_size=1).take()
    assert [part.rows for part in batch.micro_batches] == [[0]]
    assert not batches_of(sums([1]), batch_size=2, micro_batch_size=2).take().micro_batches


def test_the_test_loss_is_over_every_row_at_any_batch_size(home, loaded, tmp_path, capsys):
    texts = [row["text"] + "\f" for row in MIXED[:7]]
    expected = reference_loss(loaded[0], [(text, [True] * len(text)) for text in texts])
    flags = ("--model", home / "model", "--data", write_data(tmp_path / "mixed", test=MIXED[:7]))
    for size in (1, 4, 8):
        assert ours(*flags, "--test", "--adapter-path", "", "--batch-size", size) == 0
        assert f"Test loss {expected:.3f}," in capsys.readouterr().out


def test_empty_micro_batches_are_in_no_reported_loss(train, tmp_path):
    flags = ("--data", write_data(tmp_path / "one", train=sums([1]), valid=[]))
    flags += ("--batch-size", 1, "--steps-per-report", 12)
    alone = train("alone", *flags, "--iters", 1)
    among = train("among", *flags, "--iters", 12, "--grad-accumulation-steps", 12)
    assert log_of(among)[-1]["train_loss"] == log_of(alone)[-1]["train_loss"]
    health = checkpoint.load(among / "checkpoint.safetensors", random_state=False)["health"]
    assert health["best_loss"] == log_of(alone)[-1]["train_loss"]


def test_a_resumed_run_finishes_its_epoch_in_other_batches(train):
    flags = ("--val-batches", 0)
    train("run", *flags, "--iters", 1)
    train("run", *flags, "--resume", "--batch-size", 4, "--iters", 2)
    folder = train("run", *flags, "--resume", "--batch-size", 4, "--iters", 3)
    texts = [f"u:{row['prompt']};a:{row['completion']};\f" for row in sums(range(9))]
    assert reports_of(folder)[-1]["trained_tokens"] == sum(len(text) - 1 for text in texts)


@pytest.mark.parametrize("loss", ["--chunked-loss", "--no-chunked-loss"])
def test_the_losses_are_over_the_assistants_tokens_of_every_row(loss, train, loaded, tmp_path):
    turns = [
        ("u:" + "q" * n, "a:" + "A" * (70 - n), "u:more", "a:BB")[: 2 + n % 4] for n in (1, 2, 60)
    ]
    rows = [chat(*each) for each in turns]
    pieces = [
        (";".join([*each, ""]), [t[0] == "a" and at >= 2 for t in each for at in range(len(t) + 1)])
        for each in turns
    ]
    folder = write_data(tmp_path / "chats", train=rows, valid=rows)
    flags = ("--data", folder, "--assistant-only", "--no-add-eos", loss, "--batch-size", 4)
    validation, *_, report = log_of(train("run", *flags, "--iters", 1))
    expected = reference_loss(loaded[0], pieces)
    assert validation["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert report["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert report["trained_tokens"] == sum(sum(is_target) for _, is_target in pieces)


def test_both_flags_resume_exactly(train, interrupt):
    flags = ("--assistant-only", "--grad-accumulation-steps", 2)
    whole = train("whole", *flags)
    interrupt(3)
    train("broken", *flags, status=130)
    assert_same_run(train("broken", "--resume"), whole)


@pytest.mark.parametrize("order", ["mlx_lm", "by_length"])
def test_rows_with_nothing_to_learn_add_nothing(order, train, tmp_path, capsys):
    flags = ("--batches", order, "--mask-prompt", "--max-seq-length", 32, "--batch-size", 1)
    flags += ("--grad-accumulation-steps", 2, "--iters", 4, "--learning-rate", 1e-3)
    rows = [LONG_PROMPT, *sums([1]), LONG_PROMPT]
    folder = write_data(tmp_path / "long", train=rows, valid=rows)
    run = train("run", "--data", folder, *flags)
    assert f"nothing to learn: line 1 of {folder}/train.jsonl (" in capsys.readouterr().out
    clean = write_data(tmp_path / "short", train=sums([1]), valid=sums([1]))
    assert_same_run(run, train("clean", "--data", clean, *flags))
    assert math.isfinite(log_of(run)[0]["val_loss"]) and reports_of(run)[-1]["skipped_steps"] == 0


@pytest.mark.parametrize(
    "splits, order",
    [
        ({"train": [LONG_PROMPT] * 2}, "by_length"),
        ({"valid": [LONG_PROMPT] * 2}, "by_length"),
        ({"train": [LONG_PROMPT] * 2 + sums([1])}, "mlx_lm"),
    ],
)
def test_a_set_with_nothing_to_learn_is_refused(splits, order, train, tmp_path, capsys):
    flags = ("--data", write_data(tmp_path / "long", **splits), "--max-seq-length", 32)
    assert not train("run", *flags, "--mask-prompt", "--batches", order, status=2).exists()
    assert "has no answer within max_seq_length, 32" in capsys.readouterr().err


def test_every_row_is_checked_before_the_first_step(train, tmp_path, capsys):
    rows = [chat("u:q", "a:ok")] * 700 + [{"messages": [{"role": "assistant", "content": None}]}]
    folder = write_data(tmp_path / "chats", train=rows)
    assert not train("run", "--data", folder, "--iters", 1, status=2).exists()
    assert f"line 701 of {folder}/train.jsonl. Its turn 1 has no" in capsys.readouterr().err


def test_unset_the_length_grows_to_the_longest_row_within_the_context(train, tmp_path, capsys):
    rows = [{"prompt": "x" * 2100, "completion": "yes"}]
    flags = ("--data", write_data(tmp_path / "long", train=rows, valid=[]), "--mask-prompt")
    run = train("run", *flags, "--iters", 1)
    assert reports_of(run)[-1]["trained_tokens"] == len("yes;\f")
    assert json.loads((run / "adapter_config.json").read_text())["max_seq_length"] == 2110

    flags += ("--model", write_model(tmp_path / "short", max_position_embeddings=2107))
    assert not train("refused", *flags, status=2).exists()
    message = capsys.readouterr().err
    assert "line 1 of" in message and "--max-seq-length 2107" in message
    train("cut", *flags, "--max-seq-length", 2107, "--show-data", 0)
    assert "Cut at max_seq_length: line 1 of" in capsys.readouterr().out


def test_showing_the_data_gives_the_totals_and_writes_nothing(train, tmp_path, capsys):
    rows = [
        {"prompt": "a\rb", "completion": "cd", "id": 1},
        {"prompt": "e", "completion": "f" * 14},
    ]
    folder = write_data(tmp_path / "two", train=rows * 2, valid=[])
    flags = ("--data", folder, "--mask-prompt", "--max-seq-length", 16, "--show-data", 2)
    assert not train("run", *flags).exists()
    said = capsys.readouterr().out
    # The rows have 12 and 22 tokens, of which 4 and, within the 16, 10 are answers.
    assert f"4 rows, 56 tokens, at most 16 in a row. 50.0% are trained on, and {6 / 34:.1%}" in said
    assert f"{folder}/valid.jsonl is missing or empty, so there is no validation" in said
    assert "Keys read: prompt, completion. Not read: id." in said
    adapters, model = 7 * 2 * 8 * 32, 2 * (7 * 32 * 32 + 2 * 32) + 100 * 32 + 32
    assert f"Training {adapters:,} of {model:,} parameters ({adapters / model:.2%})" in said
    assert "for 9 iterations, or 4.50 epochs." in said
    assert said.endswith(
        f"--- line 1 of {folder}/train.jsonl\nu:a\\rb;a:⟦cd;\\x0c⟧\n\n"
        f"--- line 2 of {folder}/train.jsonl\nu:e;a:⟦ffffffffff⟧\n"
    )


def test_epochs_are_passes_over_the_data_even_if_the_batch_size_changes(train, home, tmp_path):
    texts = [f"u:{row['prompt']};a:{row['completion']};\f" for row in sums(range(12, 24))]
    flags = ["--model", home / "model", "--adapter-path", tmp_path / "run", "--num-layers", 1]
    flags += ["--data", write_data(tmp_path / "twelve", train=sums(range(12, 24)), valid=[])]
    for words, iters, epochs in [
        (("--train", "--batch-size", 2, "--epochs", 0.5), 3, 0.5),
        (("--resume", "--batch-size", 3, "--epochs", 2), 9, 2),
        (("--resume", "--grad-accumulation-steps", 2, "--epochs", 3), 13, 3),
    ]:
        assert ours(*flags, *words) == 0
        last = reports_of(tmp_path / "run")[-1]
        assert last["iteration"] == iters
        assert last["trained_tokens"] == epochs * sum(len(text) - 1 for text in texts)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the `datasets` package."""
    sets = {
        "sums": {"train": [{"q": "1+1", "a": "two"}], "validation": [{"q": "2", "a": "2"}]},
        "texts": {"train": MIXED[:1]},
    }

    def load_dataset(path, split=None):
        return sets[path] if split is None else sets[path][split.partition("[")[0]]

    monkeypatch.setattr(data, "find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))


def test_a_dataset_on_the_hub_is_announced_and_validated_on(hub, capsys):
    keys = {"prompt_feature": "q", "completion_feature": "a"}
    assert list(data.read(complete({"train": True, "data": "sums"} | keys))) == ["train", "valid"]
    assert "no folder sums, so loading the data from the hub" in capsys.readouterr().out


def test_each_of_several_datasets_has_its_own_keys_and_mask(hub, loaded):
    sums = {"path": "sums", "prompt_feature": "q", "completion_feature": "a", "mask_prompt": True}
    texts = {"path": "texts", "mask_prompt": "false"}
    settings = complete({"train": True, "val_batches": 0, "hf_dataset": [sums, texts]})
    examples, _ = tokenized(data.read(settings), loaded[1], settings, None)
    shown = [as_shown(example, loaded[1]) for example in examples["train"]]
    assert shown == ["u:1+1;a:⟦two;\f⟧", "a⟦aa\f⟧"]


LINES = "\n".join(map(json.dumps, MIXED))


@pytest.mark.parametrize(
    "text", [json.dumps(MIXED), "\ufeff" + json.dumps(MIXED, indent=2), f"\ufeff\n{LINES}\r\n\n"]
)
def test_a_file_is_read_as_people_save_it(text, tmp_path):
    (file := tmp_path / "train.jsonl").write_text(text, "utf-8")
    assert [row for _, row in rows_in(file)] == MIXED


@pytest.mark.parametrize(
    "content, message",
    [
        (b'[{"text": "a"},\n{"text"}]', "starts as one array .* as JSON: .* line 2"),
        (b'# mine\n{"text": "a"}', "line 1 of .* as JSON: .* near '# mine'"),
        (b'[{"text": "a"}, "b"]', "item 2 of .* is not an object"),
        (b'{\n  "text": "a"\n}', "line 1 of .* one whole object on each line"),
        (b'{"text": ' + b"[" * 5000 + b"]" * 5000 + b"}", "128 levels of nesting in line 1"),
        (b'{"text": ' + b"[" * 129 + b"]" * 129 + b"}", "128 levels of nesting in line 1"),
        (LINES.encode("utf-16"), "Line 1 of .* Save the file as UTF-8"),
        (LINES.encode("utf-16-le"), "must be UTF-8"),
        ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "Line 2 of .* Save the file as UTF-8"),
    ],
    ids=range(9),
)
def test_a_file_of_another_form_is_named(content, message, tmp_path):
    (tmp_path / "train.jsonl").write_bytes(content)
    with pytest.raises(BuildError, match=message):
        data.read(complete({"train": True, "data": str(tmp_path)}))


def test_the_benchmark_gives_both_orders_the_same_rows(home, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_optim.run.report.find_spec", lambda name: None)
    sizes = "--layers 1 --batch 2 --iters 2 --median-words 3"
    batching.main(["--model", str(home / "model"), "--out", str(tmp_path), *sizes.split()])
    theirs, by_length = json.loads((tmp_path / "batching.json").read_text())["results"]
    assert theirs["tokens in an epoch"] == by_length["tokens in an epoch"] + 4  # of padding


def test_an_empty_micro_batch_reports_no_nan(train):
    sizes = ["--batch-size", 1, "--grad-accumulation-steps", 4, "--iters", 12, "--val-batches", 0]
    log = reports_of(train("run", *sizes, "--steps-per-report", 1))
    assert any(not record["tokens_per_second"] for record in log)
    assert all(record["train_loss"] > 0 for record in log)
