import json

import pytest

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Sum it up."}


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Sum it up.", "context": "A cat."},
        {"instruction": "Sum it up.", "text": "A cat."},
        {"prompt": "Sum it up.", "input": "A cat."},
        {"Question": "Sum it up.", "Passage": ["A cat."]},
    ],
)
def test_a_passage_follows_its_question(read, record):
    found = read(json.dumps(record))
    assert found.prompts[0].messages == ({"role": "user", "content": "Sum it up.\n\nA cat."},)
    assert not found.left.fields


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "Be brief.", "prompt": "Sum it up."},
        {"systemPrompt": "Be brief.", "messages": [USER]},
        {"system": "Be brief.", "prompts": ["Sum it up."]},
        {"system": "Other.", "prompts": [{"messages": [SYSTEM, USER]}]},
    ],
)
def test_a_system_prompt_is_sent_once(read, record):
    assert read(json.dumps(record)).prompts[0].messages == (SYSTEM, USER)


def test_spec_bench_gives_its_category_and_first_turn(read):
    found = read('{"question_id": 81, "category": "writing", "turns": ["Sum it up.", "Again."]}')
    assert found.prompts[0].messages == (USER,)
    assert found.prompts[0].kind == "writing"
    assert (found.left.fields, found.left.later_turns) == ({"question_id"}, 1)


def test_a_label_long_enough_to_be_private_is_not_shown(read):
    found = read('{"prompt": "a", "kind": "private text that is no label"}')
    assert (found.prompts[0].kind, found.left.fields) == ("own", {"kind"})


def test_sharegpts_calls_and_results_become_openais(read):
    turns = {
        "human": "How warm?",
        "function_call": '{"name": "read", "arguments": {"room": "barn"}}',
        "observation": "9",
        "gpt": "Nine.",
    }
    conversation = [{"from": role, "value": text} for role, text in turns.items()]
    (prompt,) = read(
        json.dumps({"conversations": conversation, "tools": '[{"name": "read"}]'})
    ).prompts
    _, asked, answered = prompt.messages
    (call,) = asked["tool_calls"]
    assert call["function"] == {"name": "read", "arguments": '{"room": "barn"}'}
    assert answered == {"role": "tool", "content": "9", "tool_call_id": call["id"]}
    assert prompt.request == {"tools": [{"type": "function", "function": {"name": "read"}}]}


def test_unused_fields_are_named_at_every_level(read):
    body = {"messages": [{**USER, "images": ["a"]}], "n": 2, "stop": [], "user": None}
    found = read(json.dumps({"custom_id": "1", "body": body, "A private key?": 1}))
    assert found.left.fields == {"custom_id", "n", "messages.images", "(other)"}


def test_the_names_of_unused_fields_are_bounded(read):
    found = read(json.dumps([{"prompt": f"{n}", f"key{n}": 1} for n in range(500)]))
    assert len(found.left.fields) == 41


@pytest.mark.parametrize(
    ("fields", "sent", "unused"),
    [
        ({"temperature": 0, "stop": "x", "n": 3}, {"temperature": 0, "stop": "x"}, {"n"}),
        ({"max_completion_tokens": 9, "max_tokens": 5}, {"max_tokens": 9}, set()),
        ({"extra_body": {"top_k": 5}, "seed": None}, {"top_k": 5}, set()),
        ({"model_parameters": {"top_k": 5, "seed": 1}, "seed": 2}, {"top_k": 5, "seed": 2}, set()),
        ({"model_parameters": {"extra_body": {"top_k": 5}}}, {"top_k": 5}, set()),
        ({"top_p": "0,7", "max_tokens": "1.000"}, {"top_p": 0.7, "max_tokens": 1000}, set()),
        ({"top_p": "0.7", "max_tokens": "9"}, {"top_p": 0.7, "max_tokens": 9}, set()),
        (
            {"top_p": "NaN", "max_tokens": "1.5", "stop": "7"},
            {"stop": "7"},
            {"top_p", "max_tokens"},
        ),
        ({"tools": [], "tool_choice": "none"}, {}, set()),
        ({"tools": "a data set's text", "temperature": "warm"}, {}, {"tools", "temperature"}),
    ],
)
def test_a_records_own_request_fields(read, fields, sent, unused):
    found, bare = read(json.dumps({"prompt": "Hi", **fields})), read('{"prompt": "Hi"}')
    assert (found.prompts[0].request, found.left.fields) == (sent, unused)
    assert len(found.notes) == len(unused - {"n"})
    assert (found.digest, bool(found.fields_digest)) == (bare.digest, bool(sent))


def test_of_a_prompts_repeats_the_same_one_counts_in_any_order(read):
    rows = [json.dumps({"prompt": "Hi", "seed": seed}) for seed in (1, 2)]
    assert read("\n".join(rows)) == read("\n".join(reversed(rows)))
