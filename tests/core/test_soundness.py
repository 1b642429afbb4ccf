import pytest

from jetspec.bench.prompts import load_built_in
from jetspec.core.verdict.flaws import count_unforeseen, find_flaws, is_valid_call
from jetspec.core.verdict.measurement import Answer
from jetspec.core.verdict.soundness import find_bad_output, measure_agreement

# Tokens drawn at random from SmolLM2's vocabulary.
SALAD = """counterfeit ab digging diph Eurasianiffs Refuge accumulates fuzzy voyage Fern NG
CJtranslate Depending listener despite Oedipusnis Shermanonymincre"""
SOUND = [
    *(prompt.messages[0]["content"] for prompt in load_built_in()),
    "Yes.",
    "42",
    "東京ではコーヒーを飲みながらPythonを勉強します。とても楽しいです。\ufffd",
    "| part | count |\n|------------------------|-------|\n| belt | 12 |\n| pump | 3 |",
    "def mean(rows):\n    return sum(r[1] for r in rows) / max(len(rows), 1)  # 🙂",
]


@pytest.mark.parametrize("text", SOUND, ids=range(len(SOUND)))
def test_sound_text_has_no_flaw(text):
    assert find_flaws(text)[0] == ()


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        (" \n\n", "empty"),
        ("!" * 64, "stutter"),
        ("The answer is" + " the" * 30, "loop"),
        ("The gate stays shut until the guard has seen your badge. " * 6, "loop"),
        ("Th\ufffd\ufffd sen\x00\x01or \ufffd\ufffd is on", "garbled"),
        ("pump 水 насос مضخة belt ปั๊ม 泵 펌프 gate ворота 门", "garbled"),
        ("xkq zzrtp q7#b@ }]{ wvvkx 9f3k2 bcdfg ;;=) mnpq", "jumbled"),
        (SALAD, "salad"),
    ],
)
def test_broken_text(text, flaw):
    assert flaw in find_flaws(text)[0]


@pytest.mark.parametrize(
    ("name", "arguments", "valid"),
    [("read", '{"a": 1}', True), ("read", '{"a": ', False), ("read", "[]", False)]
    + [(name, "{}", False) for name in ("", "reed", "read")],
)
def test_tool_calls(name, arguments, valid):
    assert is_valid_call(name, arguments, {"read": ["a"]}) == valid


def test_sliding_into_a_stutter_is_a_mild_flaw():
    # SmolLM2-135M's own greedy answer, with no speculation.
    assert find_flaws("冬天骑电动自行车时应该怎样保养电池" + "\uff1b" * 46)[0] == ("loop",)


def test_a_lookup_foresees_only_pairs_that_came_before():
    assert count_unforeseen("fix: the belt is worn", ["the", " belt", " is", " worn"]) == 0
    assert count_unforeseen("why?", ["a", " b", " c", " a", " b", " c"]) == 3


def answer(side, flawed=(), flaw="loop", prompts=12, **more):
    marks = {"flaws": (flaw,), "leanings": (flaw,)}
    return [
        Answer(f"p{n}", f"{side}{n}", **{"tokens": 100, **(marks if n in flawed else {}), **more})
        for n in range(prompts)
    ]


@pytest.mark.parametrize(
    ("flaw", "count", "bad"),
    [("loop", 2, False), ("loop", 5, True), ("garbled", 1, False), ("garbled", 2, True)],
)
def test_more_flaws_than_chance_explains_are_bad(flaw, count, bad):
    assert bool(find_bad_output(answer("a"), answer("b", range(count), flaw))) == bad


def test_the_baselines_own_loops_are_not_held_against_the_candidate():
    assert find_bad_output(answer("a", range(12)), answer("b", range(12))) is None


def test_a_model_that_often_loops_may_loop_on_other_prompts():
    assert find_bad_output(answer("a", range(5)), answer("b", range(5, 10))) is None


def test_one_prompt_is_enough_for_a_grave_flaw_only():
    baseline = answer("a", prompts=1)
    assert find_bad_output(baseline, answer("b", [0], "empty", prompts=1))
    assert find_bad_output(baseline, answer("b", [0], "loop", prompts=1)) is None


def test_flaws_under_load_are_not_diluted_by_sound_answers_alone():
    loaded = answer("c", range(8), prompts=8, concurrency=8)
    assert find_bad_output(answer("a"), answer("a") + loaded)


def test_answers_cut_short_are_bad():
    assert find_bad_output(answer("a"), answer("b", tokens=3))


def test_with_no_baseline_only_wholesale_damage_is_bad():
    assert find_bad_output([], answer("b", range(12), "loop")) is None
    assert find_bad_output([], answer("b", range(12), "garbled"))


def test_other_text_is_sound_and_agreement_says_how_much():
    candidate = answer("a")[:3] + answer("b")[3:]
    assert find_bad_output(answer("a"), candidate) is None
    assert measure_agreement(answer("a"), candidate) == 0.25
