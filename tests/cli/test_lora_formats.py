"""Every format becomes the tokens that the model's own chat template gives for what it means.

The templates are those of the real models. The tokenizer has their special tokens, and bytes.
"""

import json
import re
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from mlx_optim.cli.lora.data import Split
from mlx_optim.cli.lora.examples import as_shown, tokenized
from mlx_optim.cli.lora.rules import complete
from mlx_optim.errors import BuildError

ENDINGS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
}
WITH_TOOLS = ("qwen2_5", "qwen3", "llama3_1")
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<start_of_turn>", *ENDINGS.values()]


@cache
def tokenizer_for(template, stops=True):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(["<think>", "</think>"] if template == "qwen3" else [])
    bos = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    if template:
        try:
            file = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
        except PackageNotFoundError:
            pytest.skip("`make test` installs the chat templates")
        tokenizer.chat_template = file.read_text()
    ending = core.token_to_id(ENDINGS.get(template, "</s>"))
    return TokenizerWrapper(tokenizer, eos_token_ids=[ending] if stops else [])


def example_of(row, tokenizer, **given):
    settings, split = complete({"train": True} | given), Split()
    split.add("line 7 of train.jsonl", row, settings)
    return tokenized({"train": split}, tokenizer, settings, 100_000)[0]["train"][0]


def trained(row, tokenizer, **given):
    return re.findall("⟦(.*?)⟧", as_shown(example_of(row, tokenizer, **given), tokenizer), re.S)


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair)) for pair in pairs]


def sharegpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


PAIR = turns(("user", "Add these.\n2, 2"), ("assistant", "Four, café"))
SYSTEM = turns(("system", "Be brief."))
EARLIER = turns(("user", "Hi"), ("assistant", "Hello"))
ALPACA = {"instruction": "Add these.", "input": "2, 2", "output": "Four, café"}
SHAREGPT = sharegpt(("human", "Add these.\n2, 2"), ("gpt", "Four, café"))
PARTS = [{"type": "text", "text": "Four, "}, {"type": "text", "text": "café"}]
NAMES = [{"type": "PERSON", "text": "Zoë"}]
CASES = {
    "messages": ({"messages": SYSTEM + PAIR}, SYSTEM + PAIR, {}),
    "messages as a string": ({"messages": json.dumps(PAIR)}, PAIR, {}),
    "prompt": ({"prompt": "Add these.\n2, 2", "completion": "Four, café"}, PAIR, {}),
    "prompt of turns": ({"prompt": SYSTEM + PAIR[:1], "completion": PAIR[1:]}, SYSTEM + PAIR, {}),
    "sharegpt": ({"conversations": SHAREGPT, "system": "Be brief."}, SYSTEM + PAIR, {}),
    "sharegpt by key": ({"talk": SHAREGPT, "text": "x"}, PAIR, {"chat_feature": "talk"}),
    "alpaca": (ALPACA | {"history": [["Hi", "Hello"]]}, EARLIER + PAIR, {}),
    "alpaca without input": (ALPACA | {"instruction": PAIR[0]["content"], "input": ""}, PAIR, {}),
    "alpaca by keys": (
        ALPACA | {"system": "Be brief."},
        SYSTEM + PAIR,
        {"prompt_feature": "instruction", "completion_feature": "output"},
    ),
    "alpaca beside text": (ALPACA | {"text": "x"}, PAIR, {"mask_prompt": True}),
    "parts": ({"messages": [PAIR[0], PAIR[1] | {"content": PARTS}]}, PAIR, {}),
    "null keys": ({"messages": [x | {"tool_calls": None} for x in PAIR], "tools": None}, PAIR, {}),
    "object": (
        {"prompt": "Who?", "completion": {"name": "Zoë", "known": True}},
        turns(("user", "Who?"), ("assistant", '{"name": "Zoë", "known": true}')),
        {},
    ),
    "list of objects": (
        {"prompt": "Who?", "completion": NAMES},
        turns(("user", "Who?"), ("assistant", '[{"type": "PERSON", "text": "Zoë"}]')),
        {},
    ),
}


@pytest.mark.parametrize("template", ENDINGS)
def test_each_format_has_the_tokens_of_the_messages_that_it_means(template):
    tokenizer = tokenizer_for(template)
    for name, (row, messages, given) in CASES.items():
        tokens = example_of(row, tokenizer, **given).tokens.tolist()
        assert tokens == tokenizer.apply_chat_template(messages), name


@pytest.mark.parametrize("template", ENDINGS)
def test_only_the_answers_are_trained_on(template):
    tokenizer, end = tokenizer_for(template), ENDINGS[template]
    row = {"messages": SYSTEM + EARLIER + PAIR}

    def answers(row, **given):  # Qwen3 starts the last one with empty reasoning
        return [x.rpartition("</think>")[2].strip() for x in trained(row, tokenizer, **given)]

    assert answers(row, assistant_only=True) == [f"Hello{end}", f"Four, café{end}"]
    assert answers(row, mask_prompt=True) == [f"Four, café{end}"]
    weighted = [*EARLIER, PAIR[0], PAIR[1] | {"weight": 0}]
    assert answers({"messages": weighted}) == [f"Hello{end}"]


FUNCTION = {"name": "add", "arguments": {"a": 2, "b": "é"}}
ENCODED = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def calling(function, content=None):
    call = {"type": "function", "function": function}
    answer = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [PAIR[0], answer, {"role": "tool", "content": "4"}, PAIR[1]]


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_a_tool_call_is_encoded_once(template):
    tokenizer = tokenizer_for(template)
    expected = tokenizer.apply_chat_template(calling(FUNCTION, ""), tools=TOOLS)
    steps = sharegpt(("function_call", json.dumps(ENCODED)), ("observation", "4"))
    for row in (
        {"messages": calling(FUNCTION), "tools": TOOLS},
        {"messages": calling(ENCODED), "tools": TOOLS},
        {"conversations": [SHAREGPT[0], *steps, SHAREGPT[1]], "tools": json.dumps(TOOLS)},
    ):
        assert example_of(row, tokenizer).tokens.tolist() == expected


@pytest.mark.parametrize("function", [FUNCTION, ENCODED])
def test_a_template_that_pastes_the_arguments_gets_them_as_json(function):
    (text,) = trained({"messages": calling(function)}, tokenizer_for("deepseekv3"))
    assert '```json\n{"a": 2, "b": "é"}\n```' in text


THOUGHT = [PAIR[0], PAIR[1] | {"content": "<think>Hm.</think>Four"}]


@pytest.mark.parametrize(
    "template, row, what",
    [
        ("smollm2", {"messages": calling(FUNCTION)}, "tool call"),
        ("smollm2", {"messages": PAIR, "tools": TOOLS}, "tools"),
        ("gemma3", {"messages": calling(FUNCTION)[:2]}, "tool call"),
        ("qwen2_5", {"messages": turns(("customer", "Hi"), ("assistant", "Yes"))}, "customer turn"),
        ("deepseekv3", {"messages": THOUGHT}, "<think> part"),
        ("llama3_1", {"messages": [PAIR[0], PAIR[1] | {"thinking": "Hm."}]}, "thinking"),
    ],
)
def test_what_the_template_would_drop_is_refused(template, row, what):
    with pytest.raises(BuildError, match=f"line 7 of train.jsonl.* leaves out its {what}\\."):
        example_of(row, tokenizer_for(template))


def test_reasoning_is_trained_where_the_template_has_it():
    (text,) = trained({"messages": THOUGHT}, tokenizer_for("qwen3"), mask_prompt=True)
    assert text == "<think>\nHm.\n</think>\n\nFour<|im_end|>\n"


def test_a_role_of_ones_own_is_kept_and_pointed_out(capsys):
    tokenizer, chat = tokenizer_for("smollm2"), turns(("Customer", "Hi"), ("assistant", "Yes"))
    tokens = example_of({"messages": chat}, tokenizer).tokens.tolist()
    assert tokens == tokenizer.apply_chat_template(chat)
    assert "Roles: Customer, assistant." in capsys.readouterr().out


IMAGE = [{"type": "image_url", "image_url": {"url": "cat.png"}}, PARTS[0]]


@pytest.mark.parametrize(
    "row, given, message",
    [
        ({"messages": [PAIR[0], PAIR[1] | {"content": None}]}, {}, "turn 2 has no content"),
        ({"messages": [PAIR[0] | {"content": IMAGE}]}, {}, "turn 1 has a part of type 'image_url'"),
        ({"messages": [{"content": "x"}]}, {}, "turn 1 has no role"),
        ({"conversations": sharegpt(("asistant", "x"))}, {}, "Did you mean 'assistant'"),
        ({"messages": ["Hi"]}, {}, "turn 1 is not an object"),
        ({"messages": []}, {}, "not a list of turns"),
        ({"messages": calling(FUNCTION | {"arguments": "{a: 2}"})}, {}, "arguments .* as JSON"),
        ({"messages": SYSTEM + PAIR, "system": "Be long."}, {}, "a system turn, and another"),
        ({"question": "Why?", "answer": "So."}, {}, "it has 'question', 'answer'. Name other"),
        ({"text": "abc"}, {"text_feature": "body"}, "needs 'body', but it has 'text'"),
        ({"text": ["abc"]}, {}, "'text' is not a string"),
        ({"text": "abc"}, {"mask_prompt": True}, "plain text"),
        ({"text": "a\ud83d"}, {}, r"half a character, '\\ud83d'"),
        ({"text": "a" * 2_000_000}, {"max_seq_length": 64}, "the limit is 2,000,000"),
        ({"messages": EARLIER + PAIR}, {"chat_template": False}, "Only a chat template"),
        ({"messages": PAIR[:1] + PAIR}, {}, "roles must alternate"),
    ],
    ids=range(16),
)
def test_a_bad_row_is_refused_with_its_place(row, given, message):
    with pytest.raises(BuildError, match=f"line 7 of train.jsonl.*{message}"):
        example_of(row, tokenizer_for("gemma3"), **given)


@pytest.mark.parametrize("text", ["abc", "<s>abc", "abc</s>", "<s>abc</s>"])
def test_a_text_has_one_bos_and_one_eos(text):
    tokenizer = tokenizer_for("llama3_1")
    assert as_shown(example_of({"text": text}, tokenizer), tokenizer) == "<s>⟦abc</s>⟧"


def test_a_named_key_may_be_another_formats_usual_one():
    tokenizer, row = tokenizer_for(None), {"prompt": "2+2=", "completion": "4"}
    assert trained(row, tokenizer, text_feature="completion") == ["4</s>"]


@pytest.mark.parametrize("template, given", [("qwen2_5", {"chat_template": False}), (None, {})])
def test_without_a_template_prompt_and_completion_are_joined(template, given):
    tokenizer, row = tokenizer_for(template), {"prompt": "2+2=", "completion": " 4"}
    example = example_of(row, tokenizer, mask_prompt=True, **given)
    assert as_shown(example, tokenizer) == "<s>2+2=⟦ 4</s>⟧"


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma3"])
def test_a_base_model_learns_to_stop_after_every_answer(template):
    tokenizer, row = tokenizer_for(template, stops=False), {"messages": EARLIER + PAIR}
    assert trained(row, tokenizer, assistant_only=True) == ["Hello</s>", "Four, café</s>"]
    own = tokenizer.apply_chat_template(EARLIER + PAIR, tokenize=False)
    expected = own.replace("Hello", "Hello</s>").partition("café")[0] + "café</s>"
    assert tokenizer.decode(example_of(row, tokenizer).tokens.tolist()) == expected
    assert tokenizer.decode(example_of(row, tokenizer, add_eos=False).tokens.tolist()) == own
