"""Any other argument arrives byte for byte, and any model name stays text. A real shell judges."""

import json
import shlex
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetspec.command.expand import expand_line
from jetspec.command.launch import guess_endpoint, inspect_command
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import escape_literal, format_directives
from jetspec.reasons import Refusal
from jetspec.tuning import Tuning
from tests.command.shapes import UPSTREAM
from tests.command.units import make_unit

quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)
NASTY = [*" \t\n\r'\"\\$%;&|<>(){}[]*?#~!`=,", "$(id)", "${HOME}", "$$", "%n", "\\\n", "é", "a"]
texts = st.one_of(
    st.lists(st.sampled_from(NASTY), max_size=8).map("".join),
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12),
)
values = texts.filter(lambda text: not text.startswith("-"))
OURS = [
    ["--gpu-memory-utilization", "0.9"],
    ["--device_memory_utilization=0.9"],
    ["-sc", '{"method": "mtp"}'],
    ["--speculative-config.method=mtp"],
    ["--spec-tokens", "2"],
]
others = st.one_of(
    values.map(lambda text: ["--chat-template", text]),
    texts.map(lambda text: [f"--tokenizer={text}"]),
    st.just(["--enforce-eager"]),
)
groups = st.lists(st.one_of(others, st.sampled_from(OURS)), max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (folder / "vllm").chmod(0o755)
    return folder


def run(argv, folder, environment):
    environment = {**environment, "PATH": f"{folder}:/usr/bin:/bin"}
    done = subprocess.run(argv, env=environment, cwd=folder, capture_output=True, check=True)
    assert not done.stderr
    return done.stdout.decode().split("\0")[:-1]


def flatten(groups):
    return [word for group in groups for word in group]


def check_arrival(arrived, wanted, model):
    assert arrived[:-4] == wanted
    assert arrived[-4::2] == ["--speculative-config", "--gpu-memory-utilization"]
    assert (json.loads(arrived[-3]), arrived[-1]) == ({"model": model}, "0.5")


def quote_doubly(word):
    return '"' + "".join("\\" * (c in '$`"\\') + c for c in word) + '"'


@quick
@given(st.sampled_from([["vllm", "serve"], ["docker", "run", "--rm", UPSTREAM]]), groups, texts)
def test_on_the_units_own_line(head, groups, model):
    unit = make_unit(*head, "m", *map(escape_literal, flatten(groups)))
    changed = retune_command(unit, "auto", {}.get, Tuning({"model": model}, 0.5))
    wanted = [*head, "m", *flatten(group for group in groups if group not in OURS)]
    check_arrival(expand_line(changed.lines[0], {}), wanted, model)
    reset, line = format_directives(unit, changed)
    assert (reset, line.isprintable()) == ("ExecStart=", True)


@quick
@given(
    groups=groups,
    model=texts,
    key=values,
    quotes=st.lists(st.sampled_from([shlex.quote, quote_doubly]), min_size=2, max_size=2),
    gap=st.sampled_from([" ", "\t ", " \\\n "]),
    ending=st.sampled_from(["", " ", " 2>&1", ";true", " | cat", " # note", "\n", " ${UNSET}"]),
    shells=st.lists(st.sampled_from(["bash", "sh"]), min_size=1, max_size=2),
)
def test_inside_shells(folder, groups, model, key, quotes, gap, ending, shells):
    words = gap.join(map(quotes[0], flatten(groups)))
    script = f'cd . && vllm serve m --api-key "$KEY" {words}{ending}'
    for shell in shells[1:]:
        script = f"exec {shell} -c {quotes[1](script)}"
    environment = {"KEY": key}
    unit = make_unit(shells[0], "-c", escape_literal(script), environment=environment)
    (line,) = retune_command(unit, "auto", {}.get, Tuning({"model": model}, 0.5)).lines
    wanted = ["serve", "m", "--api-key", key, *flatten(g for g in groups if g not in OURS)]
    check_arrival(run(expand_line(line, environment), folder, environment), wanted, model)
    # The key is still a reference: another value takes its place.
    assert run(expand_line(line, {}), folder, {"KEY": "new"})[3] == "new"


@pytest.mark.parametrize("reference", ["${EXTRA}", "$EXTRA", "$$EXTRA"])
@pytest.mark.parametrize("before", ["", "--seed 1 ", "--gpu-memory-utilization 0.9"])
def test_a_later_edit_of_a_variable_is_not_masked(folder, reference, before):
    unit = make_unit("sh", "-c", f"vllm serve m {reference}", environment={"EXTRA": before})
    (line,) = retune_command(unit, "auto", {}.get, Tuning({"model": "d"}, 0.5)).lines
    after = {"EXTRA": "--seed 2"}
    check_arrival(run(expand_line(line, after), folder, after), ["serve", "m", "--seed", "2"], "d")


@quick
@given(texts, st.sampled_from(["bash", "sh"]))
def test_through_an_unquoted_variable_in_a_wrapper(folder, model, shell):
    unit = make_unit("/run.sh")
    changed = retune_command(unit, "environment", {}.get, Tuning({"model": model}, 0.5))
    arrived = run([shell, "-c", "vllm serve $JETSPEC_VLLM_ARGS"], folder, changed.environment)
    check_arrival(arrived, ["serve"], model)
    assert [line.isprintable() for line in format_directives(unit, changed)] == [True] * 3


FRAGMENTS = [*NASTY, *flatten(OURS), "vllm serve m ", "docker run ", UPSTREAM, " --config ", " -c "]
FRAGMENTS += [" --port ", " -v ", " --mount ", " --entrypoint ", ". /f", "/f", "export ", "env "]
FRAGMENTS += ["set ", "cd ", "for ", "if ", "uv run ", "bash", "docker compose up", "A=", " ", " "]
soup = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@settings(quick, max_examples=400)
@given(soup, soup, st.booleans(), st.sampled_from(["auto", "environment"]))
def test_any_command_is_understood_or_refused(text, file, in_shell, inject):
    unit = make_unit("sh", "-c", text) if in_shell else make_unit(*text.split(" "))
    assert guess_endpoint(unit, lambda _: file)[0].startswith("http")
    launch = None
    with suppress(Refusal):
        launch = inspect_command(unit, inject, lambda _: file)
    if launch and inject == "auto":
        tuning = Tuning({"method": "ngram"}, 0.5)
        changed = retune_command(unit, inject, lambda _: file, tuning)
        assert inspect_command(changed, inject, lambda _: file).deployment.own == tuning
