"""A trained turn has the context that the sampler would get, and all its content as the target."""

import datetime
import itertools
import json
import random
import re

import pytest

import chats
from rollmesh import InputError
from rollmesh.agents.replies import encode_replies
from rollmesh.data.chat.messages import Chat, read_messages
from rollmesh.data.loss_masks import encode_completion, encode_text, encode_turns

LIMIT = 4096
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def open_family(tmp_path_factory):
    """Opens the tokenizers of transformers and of Rollmesh for a family's name or a template."""

    def open_family(name, kind="byte-level", **settings):
        theirs = chats.make_tokenizer(
            kind, chats.FAMILIES[name].template if name in chats.FAMILIES else name
        )
        return theirs, chats.open_tokenizer(tmp_path_factory.mktemp("model"), theirs, **settings)

    return open_family


def talk(*texts, system=None):
    turns = [
        {"role": role, **(text if isinstance(text, dict) else {"content": text})}
        for role, text in zip(itertools.cycle(("user", "assistant")), texts)
    ]
    return [{"role": "system", "content": system}, *turns] if system else turns


def call(arguments, content=""):
    function = {"name": "look_up", "arguments": arguments}
    return {"content": content, "tool_calls": [{"type": "function", "function": function}]}


def list_turns(sequences):
    """Yields the context ids and the target ids of each trained turn."""
    for ids, mask in sequences:
        at = 0
        for is_trained, stretch in itertools.groupby(mask):
            size = len(list(stretch))
            if is_trained:
                yield ids[:at], ids[at : at + size]
            at += size


def decode_after(tokenizer, context, target):
    before, whole = tokenizer.decode(context), tokenizer.decode(context + target)
    assert whole.startswith(before)
    return whole[len(before) :]


def trained_texts(theirs, ours, messages, first=0, **options):
    sequences = encode_turns(ours, Chat(read_messages(messages)), first, LIMIT, **options)
    return [
        (theirs.decode(context), decode_after(theirs, context, target))
        for context, target in list_turns(sequences)
    ]


def draw_chat(rng, family):
    """Returns a random chat. Each text has a unique word, by which a test can trace it."""
    numbers = itertools.count()

    def text():
        words = [*rng.choices(chats.WORDS, k=rng.randrange(4)), f"w{next(numbers)}w"]
        return rng.choice(["", " "]).join(rng.sample(words, len(words)))

    def answer(fields):
        style = (
            rng.choice(["none", "field", "inline", "spaced"]) if family.has_reasoning else "none"
        )
        if style == "field":
            fields["reasoning_content"] = text()
        elif style != "none":
            gap = "\n" * (style == "spaced")
            fields["content"] = f"<think>{gap}{text()}{gap}</think>{gap * 2}{fields['content']}"
        return {"role": "assistant", **fields, **({"weight": 0} if rng.random() < 0.15 else {})}

    has_tools = family.has_tools and rng.random() < 0.5
    messages = [{"role": "system", "content": text()}] * (family.has_system and rng.random() < 0.5)
    for _ in range(rng.randrange(1, 4)):
        messages.append({"role": "user", "content": text()})
        while has_tools and rng.random() < 0.4:
            messages += [answer(call({"topic": text()})), {"role": "tool", "content": text()}]
        messages.append(answer({"content": text()}))
    return messages, TOOLS if has_tools else None


@pytest.mark.parametrize("kind", chats.KINDS)
@pytest.mark.parametrize("name", chats.FAMILIES)
def test_each_turn_has_the_samplers_context_and_its_whole_content_as_target(
    open_family, name, kind
):
    family, rng = chats.FAMILIES[name], random.Random(f"{name}/{kind}")
    theirs, ours = open_family(name, kind)
    for _ in range(30):
        messages, tools = draw_chat(rng, family)
        trained = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and "weight" not in message
        ]
        turns = list_turns(encode_turns(ours, Chat(read_messages(messages), tools), 0, LIMIT))
        for index, (context, target) in zip(trained, turns, strict=True):
            asked = theirs.apply_chat_template(
                messages[:index], tools=tools, add_generation_prompt=True
            )
            assert context == asked["input_ids"]
            said, turn = decode_after(theirs, context, target), messages[index]
            assert target.index(theirs.convert_tokens_to_ids(family.end)) == len(target) - 1
            assert target[-1] in ours.end_ids
            for part in (
                turn.get("reasoning_content", ""),
                *re.split("</?think>", turn["content"]),
            ):
                assert part.strip() in said
            for each in turn.get("tool_calls", ()):
                assert json.dumps(each["function"], ensure_ascii=False) in said
            own_words = re.findall(r"w\d+w", json.dumps(turn))
            assert sorted(re.findall(r"w\d+w", said)) == sorted(own_words)
            whole = theirs.decode(context + target).rpartition("[/INST]")[2]
            assert whole.count("<think>") == whole.count("</think>")


@pytest.mark.quick
@pytest.mark.parametrize("kind", chats.KINDS[:2])
def test_a_system_text_that_the_template_moves_stays_in_each_context(open_family, kind):
    found = trained_texts(*open_family("mistral", kind), talk("Hi", "Oak", "Go", "7", system="Sys"))
    assert found == [
        ("<s>[INST] Sys\n\nHi[/INST]", " Oak</s>"),
        ("<s>[INST] Hi[/INST] Oak</s>[INST] Sys\n\nGo[/INST]", " 7</s>"),
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("turn", "target"),
    [
        ("<think>3 + 4</think>7", "3 + 4</think>7</s>"),
        ("<think>\n3 + 4\n</think>\n\n7", "3 + 4\n</think>\n\n7</s>"),
        ("3 + 4\n</think>\n\n7", "3 + 4\n</think>\n\n7</s>"),
        ({"content": "7", "reasoning": "3 + 4"}, "3 + 4\n</think>\n\n7</s>"),
        ("<b>7", "\n</think>\n\n<b>7</s>"),
    ],
)
def test_reasoning_that_the_template_cuts_out_is_trained_on(open_family, turn, target):
    found = trained_texts(*open_family("r1"), talk("Sum", turn))
    assert found == [("<s>[INST]Sum[/INST]<think>\n", target)]


def test_turns_share_a_sequence_if_the_template_does_not_rewrite_them(open_family):
    theirs, ours = open_family("qwen2.5")
    messages = talk("Hi", "Oak", "More", "the tree")
    ((ids, _),) = encode_turns(ours, Chat(messages), 0, LIMIT)
    # The template's final newline is not part of the sequence.
    assert ids == theirs.apply_chat_template(messages)["input_ids"][:-1]
    assert theirs.bos_token_id not in ids


@pytest.mark.parametrize("kind", chats.KINDS)
@pytest.mark.parametrize("answer", ["Oak", " Oak", "\nOak", "  Oak", "0 木"])
def test_a_completion_decodes_to_the_text_that_was_given(open_family, kind, answer):
    theirs, ours = open_family("gemma", kind)
    ((context, target),) = list_turns([encode_completion(ours, "Name a tree\n", answer, LIMIT)])
    assert context == theirs("Name a tree\n").input_ids
    assert decode_after(theirs, context, target) == f"{answer}</s>"
    reply = encode_replies(ours, None, [{"role": "user", "content": answer}], 0)
    assert decode_after(theirs, context, reply) == answer


@pytest.mark.parametrize("kind", chats.KINDS)
def test_a_whole_text_has_its_tokenizers_ids_and_one_bos(open_family, kind):
    theirs, ours = open_family("gemma", kind)
    assert encode_text(ours, "Oak", LIMIT).ids == [*theirs("Oak").input_ids, theirs.eos_token_id]
    assert encode_text(ours, "<s>Oak</s>", LIMIT).ids == theirs("<s>Oak</s>").input_ids[1:]


@pytest.mark.parametrize("kind", chats.KINDS)
def test_a_long_text_is_encoded_only_as_far_as_its_limit(open_family, kind):
    theirs, ours = open_family("gemma", kind)
    text = "".join(random.Random(0).choices(chats.WORDS, k=20_000))
    (ids,) = ours.encode([text], limit=100)
    assert 100 < len(ids) < 5000
    assert ids[:101] == theirs(text).input_ids[:101]
    assert encode_text(ours, text, 100).ids[:100] == ids[:100]


def test_a_completion_continues_an_assistant_turn_that_the_prompt_began(open_family):
    messages = [*talk("Sum", "It is "), {"role": "assistant", "content": "7"}]
    found = trained_texts(*open_family("gemma"), messages, 2, continues=True)
    assert found == [("<s><open>user\nSum<end>\n<open>model\nIt is", " 7<end>")]


def test_a_target_has_one_end_token_and_it_comes_last(open_family):
    theirs, ours = open_family("qwen2.5")
    for content, said in [("Oak<end>", "Oak<end>"), ("a </s> tag", "a </s> tag<end>")]:
        ((context, target),) = list_turns(encode_turns(ours, Chat(talk("Hi", content)), 0, LIMIT))
        assert decode_after(theirs, context, target) == said
        assert not set(target[:-1]) & set(ours.end_ids)


def test_a_template_without_an_end_token_still_teaches_the_model_to_stop(open_family):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert trained_texts(*open_family(template), talk("Hi", "Oak")) == [
        ("user:Hi\n\nassistant:", "Oak</s>")
    ]


@pytest.mark.parametrize(
    ("closing", "last", "target"),
    [
        ("<end></s>", "", "Oak<end></s>"),
        ("<end>\n", "</s>", "Oak<end>"),
        ("</b> <stop>\n", "", "Oak</b> <stop>"),
    ],
)
def test_the_end_of_a_turn_is_found_in_the_template(tmp_path, closing, last, target):
    template = (
        f"{{% for m in messages %}}<open>{{{{ m.content }}}}{closing}{{% endfor %}}"
        f"{{{{ '<open>' if add_generation_prompt else '{last}' }}}}"
    )
    theirs = chats.make_tokenizer("byte-level", template)
    theirs.add_tokens(["<stop>"])
    ours = chats.open_tokenizer(tmp_path, theirs)
    assert trained_texts(theirs, ours, talk("Hi", "Oak"))[0][1] == target
    ids = theirs(target, add_special_tokens=False).input_ids
    assert [each for each in ids if each in ours.end_ids] == ids[-1:]
    assert ours.decode(ids[-1:]) == ""


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("llama3.2", talk("Hi", call({}, "Let me see.")), "message 2: .* the text beside its call"),
        ("gemma", talk("Hi", call({"a": 1})), "leaves out the call of `look_up`"),
        ("qwen2.5", talk("Hi", {"content": "7", "thinking": "hm"}), "`reasoning_content`"),
        ("qwen2.5", talk("Hi", call('{"a": ')), "are no JSON object"),
        ("gemma", talk("Hi", "Oak", system="Sys"), "no system role"),
        (
            "mistral",
            [*talk("Hi", "Oak"), {"role": "tool", "content": "42"}, *talk("Go", "7")],
            "leaves out message 3, whose role is `tool`",
        ),
        ("qwen2.5", [*talk("Hi", "Oak"), {"role": "asistant", "content": "7"}], "`asistant`"),
    ],
    ids=range(7),
)
def test_a_turn_that_cannot_be_trained_whole_is_refused(open_family, name, messages, message):
    with pytest.raises(InputError, match=message):
        trained_texts(*open_family(name), messages)


def test_thinking_can_be_switched_off_but_not_for_a_turn_that_thinks(open_family):
    pair = open_family("qwen3", chat_template_kwargs={"enable_thinking": False})
    ((context, target),) = trained_texts(*pair, talk("Hi", "Oak"))
    assert context.endswith("assistant\n<think>\n\n</think>\n\n")
    assert target == "Oak<end>"
    with pytest.raises(InputError, match="asks for a turn with none"):
        trained_texts(*pair, talk("Hi", "<think>hm</think>Oak"))


def test_a_template_sees_the_date_that_it_is_given(open_family):
    chat = Chat(talk("Hi"))
    _, fixed = open_family("llama3.2", now=datetime.datetime(2001, 2, 3))
    theirs, free = open_family("llama3.2")
    today = theirs.apply_chat_template(chat.messages, add_generation_prompt=True, tokenize=False)
    assert free.template.render_prompt(chat) == today
    assert fixed.template.render_prompt(chat) == re.sub(r"\d\d \w+ \d{4}", "03 Feb 2001", today)
