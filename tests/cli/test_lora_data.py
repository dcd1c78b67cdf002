"""Which rows and tokens are trained on. The tiny model's tokens are characters."""

import json
import math
import string
from collections import Counter
from itertools import chain

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner import datasets

from benchmarks import batching
from benchmarks.ranks import launch
from mlx_optim import checkpoint
from mlx_optim.cli.lora import data
from mlx_optim.cli.lora.batches import Batches, batch_of
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.jsonl import read_rows
from mlx_optim.cli.lora.ranks import Ranks
from mlx_optim.cli.lora.settings import changed, complete
from mlx_optim.errors import BuildError
from support import assert_close
from tiny_lm import ROOT, TEMPLATE, adapters_of, assert_same_run, log_of, sums, write_data

pytestmark = pytest.mark.filterwarnings("ignore:.*is cut to max_seq_length")

MIXED = [
    {"text": letter * (90 if at % 4 == 1 else 3 + at)} for at, letter in enumerate("abcdefghijk")
]
LONG_PROMPT = {"prompt": "x" * 40, "completion": "y"}
BY_LENGTH = ("--batches", "by_length")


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
        examples = data.load_examples(settings, {"train": rows}, loaded[1])["train"]
        return Batches(examples, settings, Ranks())

    return build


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
    "{% for m in messages[1:] %}{{ m.role[0] }}:"
    "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
ENDS_THE_CHAT = TEMPLATE.replace("a:{%", "a:{% else %}${%")


@pytest.mark.parametrize("template", [TEMPLATE, THINKING, MOVES_SYSTEM])
def test_a_masked_prompt_leaves_the_whole_answer(template, batches_of, capsys):
    rows = [chat("s:be brief", "u:why", "a:because it is so")]
    batch = batches_of(rows, template, mask_prompt=True).take()
    assert trained_text(batch) == ["because it is so;0"]  # as in mlx-lm, with a token of padding
    assert ("The whole answer counts" in capsys.readouterr().out) == (template != TEMPLATE)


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
    batch = batches_of(rows, template, assistant_only=True, batches=order).take()
    assert trained_text(batch) == ["ok;", "ok;", last]


def test_assistant_turns_may_open_a_chat_and_be_cut(batches_of):
    rows = [chat("a:hello", "u:hi", "a:welcome", "u:bye", "a:lost")]
    batch = batches_of(rows, assistant_only=True, mask_prompt=True, max_seq_length=18).take()
    assert trained_text(batch) == ["hello;", "wel"]
    assert trained_text(batches_of(sums([2]), assistant_only=True).take()) == ["is 4;"]
    with pytest.raises(BuildError, match="the train set is plain text"):
        batches_of(MIXED, assistant_only=True)
    with pytest.raises(BuildError, match="has no assistant turn"):
        batches_of([chat("u:anyone")], assistant_only=True)


def test_by_length_has_no_padding_among_its_targets(batches_of):
    batch = batches_of([{"text": "abcd"}], batches="by_length", batch_size=4).take()
    assert (trained_text(batch), batch.targets) == (["bcd\f"], 4)
    with pytest.warns(UserWarning, match="1 of the 2 examples.*example 1, is empty"):
        assert batches_of([{"text": ""}, {"text": "abcd"}]).take().rows == [1]


def test_by_length_takes_every_row_once_an_epoch_with_little_padding(batches_of, capsys):
    batches = batches_of(MIXED, batches="by_length", batch_size=4)
    epochs = [[batches.take() for _ in range(3)] for _ in range(3)]
    for epoch in epochs:
        assert sorted(chain(*(batch.rows for batch in epoch))) == list(range(11))
        assert sorted(batch.arrays[0].shape for batch in epoch) == [(3, 97), (4, 33), (4, 33)]
    assert len({frozenset(batch.rows) for batch in chain(*epochs)}) > 3
    assert capsys.readouterr().out == ""


def test_what_mlx_lms_batches_waste_is_told(batches_of, capsys):
    batches_of(MIXED, batch_size=4)
    notice = capsys.readouterr().out
    assert "the same 3 of the 11 examples" in notice and "--batches by_length" in notice
    assert f"{1 - (2 * 91 + 4 + 6 + 7 + 8 + 10 + 11) / (8 * 97):.0%} of the tokens" in notice
    batches_of(sums(range(8)), batch_size=4)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("order", ["mlx_lm", "by_length"])
def test_other_batch_sizes_finish_the_epoch_with_the_unseen_rows(order, batches_of):
    def resumed(batches, size):
        later = Batches(batches._examples, changed(batches._settings, batch_size=size), Ranks())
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


@pytest.mark.parametrize("size, steps", [(2, 2), (1, 4)])
def test_accumulated_batches_by_length_are_one_large_batch(size, steps, train, tmp_path):
    folder = write_data(tmp_path / "mixed", train=MIXED, valid=[])
    flags = ("--data", folder, *BY_LENGTH, "--optimizer", "sgd")
    large = train("large", *flags, "--batch-size", 4, "--iters", 4)
    sizes = ("--batch-size", size, "--grad-accumulation-steps", steps, "--iters", 4 * steps)
    small = train("small", *flags, *sizes)
    assert log_of(small)[-1]["trained_tokens"] == log_of(large)[-1]["trained_tokens"]
    for name, expected in adapters_of(large).items():
        np.testing.assert_allclose(adapters_of(small)[name], expected, rtol=1e-4, atol=1e-7)


def test_empty_micro_batches_are_in_no_reported_loss(train, tmp_path):
    flags = ("--data", write_data(tmp_path / "one", train=sums([1]), valid=[]), *BY_LENGTH)
    flags += ("--batch-size", 1, "--steps-per-report", 12)
    alone = train("alone", *flags, "--iters", 1)
    among = train("among", *flags, "--iters", 12, "--grad-accumulation-steps", 12)
    assert log_of(among)[-1]["train_loss"] == log_of(alone)[-1]["train_loss"]
    health = checkpoint.load(among / "checkpoint.safetensors", random_state=False)["health"]
    assert health["best_loss"] == log_of(alone)[-1]["train_loss"]


def test_a_resumed_run_finishes_its_epoch_in_other_batches(train):
    flags = (*BY_LENGTH, "--val-batches", 0)
    train("run", *flags, "--iters", 1)
    train("run", "--resume", "--batch-size", 4, "--iters", 2)
    folder = train("run", "--resume", "--batch-size", 4, "--iters", 3)
    texts = [f"u:{row['prompt']};a:{row['completion']};" for row in sums(range(9))]
    assert log_of(folder)[-1]["trained_tokens"] == sum(len(text) - 1 for text in texts)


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
    flags = ("--data", folder, *BY_LENGTH, "--assistant-only", loss, "--batch-size", 4)
    validation, report = log_of(train("run", *flags, "--iters", 1))
    expected = reference_loss(loaded[0], pieces)
    assert validation["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert report["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert report["trained_tokens"] == sum(sum(is_target) for _, is_target in pieces)


def test_both_flags_resume_exactly(train, interrupt):
    flags = (*BY_LENGTH, "--assistant-only", "--grad-accumulation-steps", 2)
    whole = train("whole", *flags)
    interrupt(3)
    train("broken", *flags, status=130)
    assert_same_run(train("broken", "--resume"), whole)
    assert json.loads((whole / "adapter_config.json").read_text())["mlx_optim_run"] == 2


@pytest.mark.parametrize("order", ["mlx_lm", "by_length"])
def test_rows_with_nothing_to_learn_add_nothing(order, train, tmp_path):
    flags = ("--batches", order, "--mask-prompt", "--max-seq-length", 32, "--batch-size", 1)
    flags += ("--grad-accumulation-steps", 2, "--iters", 4)
    rows = [LONG_PROMPT, *sums([1]), LONG_PROMPT]
    folder = write_data(tmp_path / "long", train=rows, valid=rows)
    with pytest.warns(UserWarning, match="of the (train|valid) set") as caught:
        run = train("run", "--data", folder, *flags)
    counts = [str(x.message) for x in caught if "nothing to learn" in str(x.message)]
    assert [x.startswith("2 of the 3 examples") for x in counts] == [True, True]
    clean = write_data(tmp_path / "short", train=sums([1]), valid=sums([1]))
    assert_same_run(run, train("clean", "--data", clean, *flags))
    assert math.isfinite(log_of(run)[0]["val_loss"]) and log_of(run)[-1]["skipped_steps"] == 0


@pytest.mark.parametrize("rows", [[LONG_PROMPT] * 2, [LONG_PROMPT] * 2 + sums([1])])
def test_a_set_with_nothing_to_learn_is_refused(rows, train, tmp_path, capsys):
    flags = ("--data", write_data(tmp_path / "long", train=rows), "--max-seq-length", 32)
    assert not train("run", *flags, "--mask-prompt", status=2).exists()
    assert "has no answer within max_seq_length, 32" in capsys.readouterr().err


def test_an_answer_that_is_not_text_is_warned_of(batches_of):
    with pytest.warns(UserWarning, match="Example 2 .* 'completion' that is not a string"):
        batches_of([*sums([1]), {"prompt": "2", "completion": {"day": "Monday"}}])


def test_data_from_the_hub_is_announced(monkeypatch, capsys):
    """An empty `data:` leaves mlx-lm's default."""
    monkeypatch.setattr(data, "find_spec", lambda name: True)
    assert data.read_local(complete({"train": True})) is None
    assert "no folder mlx-community/WikiSQL, so loading that dataset" in capsys.readouterr().out


def test_each_of_several_datasets_has_its_own_columns_and_mask(loaded):
    settings = complete({"train": True, "batch_size": 1, "batches": "by_length"})
    answers = datasets.CompletionsDataset([{"q": "1+1", "a": "two"}], loaded[1], "q", "a", True)
    joined = datasets.ConcatenatedDataset([answers, datasets.TextDataset(MIXED[:1], loaded[1])])
    examples = Examples(joined, "train", settings)
    texts = [trained_text(batch_of(examples, [row], settings)) for row in range(2)]
    assert texts == [["two;"], ["aa\f"]]


@pytest.mark.parametrize("indent, encoding", [(None, "utf-8"), (2, "utf-8-sig")])
def test_one_array_is_read_as_its_rows(indent, encoding, tmp_path):
    (file := tmp_path / "train.jsonl").write_text(json.dumps(MIXED, indent=indent), encoding)
    assert read_rows(file) == MIXED


@pytest.mark.parametrize(
    "text, message",
    [
        ('[{"text": "a"},\n{"text"}]', "starts as one array .* not JSON: .* line 2"),
        ('# mine\n{"text": "a"}', "Line 1 of .* not JSON: .* near '# mine'"),
        ('[{"text": "a"}, "b"]', "Item 2 of .* is not an object"),
        ('{\n  "text": "a"\n}', "Line 1 of .* Put each on one line"),
        ('{"text": ' + "[" * 5000 + "]" * 5000 + "}", "Line 1 of .* more than 64 levels"),
        ('{"text": ' + "[" * 64 + "]" * 64 + "}", "Line 1 of .* more than 64 levels"),
    ],
    ids=range(6),
)
def test_a_file_of_another_form_is_named(text, message, tmp_path):
    (file := tmp_path / "train.jsonl").write_text(text)
    with pytest.raises(BuildError, match=message):
        read_rows(file)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nothing to learn")
def test_two_ranks_are_one_large_batch_and_survive_idle_rows(train, home, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    rows = [chat("u:q", f"a:{'A' * (n * n)}", "u:more", f"a:{n}") for n in range(9)]
    mixed = write_data(tmp_path / "data", train=rows, valid=rows[:3])
    pair = [LONG_PROMPT, *sums([1])]
    long = write_data(tmp_path / "long", train=pair, valid=pair)
    launch(2, tmp_path, ROOT / "tests/cli/data_ranks.py", home, tmp_path)

    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    flags = ("--optimizer", "sgd", "--val-batches", -1)
    sizes = ("--batch-size", 4, "--iters", 4)
    masked = ("--mask-prompt", "--max-seq-length", 32, "--iters", 3)
    alone = {
        "whole": train("large", *flags, "--data", mixed, *BY_LENGTH, "--assistant-only", *sizes),
        "masked": train("one", *flags, "--data", long, *masked),
    }
    for name, expected in alone.items():
        assert_close(adapters_of(tmp_path / name), adapters_of(expected))
        first = log_of(tmp_path / name)[0]["val_loss"]
        assert first == pytest.approx(log_of(expected)[0]["val_loss"], rel=1e-5)
    assert (tmp_path / "errors0").read_text().endswith("on all ranks with --resume.\n")


def test_the_benchmark_gives_both_orders_the_same_rows(home, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_optim.cli.lora.report.find_spec", lambda name: None)
    sizes = "--layers 1 --batch 2 --iters 2 --median-words 3"
    batching.main(["--model", str(home / "model"), "--out", str(tmp_path), *sizes.split()])
    default, by_length = json.loads((tmp_path / "batching.json").read_text())["results"]
    assert default["tokens in an epoch"] == by_length["tokens in an epoch"] + 4  # of padding


def test_a_validation_set_with_nothing_to_learn_is_left_out(train, tmp_path):
    data = write_data(tmp_path / "long", valid=[{"prompt": "x" * 40, "completion": "y"}] * 2)
    with pytest.warns(match="That set is left out"):
        folder = train("run", "--data", data, "--mask-prompt", "--max-seq-length", 32, "--iters", 1)
    assert not any("val_loss" in record for record in log_of(folder))


def test_the_plan_tells_of_a_row_that_cannot_be_tokenized(train, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "x"}]}] * 4 + [
        {"messages": [{"content": "x"}]}
    ]
    with pytest.warns(match="Example 5 of the train set cannot be tokenized"):
        train("run", "--data", write_data(tmp_path / "chats", train=rows), "--plan")


def test_an_empty_micro_batch_reports_no_nan(train):
    sizes = ["--batch-size", 1, "--grad-accumulation-steps", 4, "--iters", 12, "--val-batches", 0]
    log = log_of(train("run", *sizes, "--batches", "by_length", "--steps-per-report", 1))
    assert any(not record["tokens_per_second"] for record in log)
    assert all(record["train_loss"] > 0 for record in log)
