from dataclasses import replace

import pytest

from jetspec.command.launch import guess_endpoint, inspect_command
from jetspec.command.redact import describe_command
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import format_directives
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning
from tests.command.shapes import KEY, MANAGED, MODEL, REFUSED, SHAPES, TOKEN
from tests.command.units import parse_shape

EAGLE = {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 5}
TUNINGS = [Tuning(EAGLE, 0.55), Tuning(EAGLE), Tuning(None, 0.55), Tuning()]


def each(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: shape.name)


@each(MANAGED)
def test_a_shape_is_understood(shape):
    launch = inspect_command(parse_shape(shape), shape.inject, shape.files.get)
    assert (launch.url, launch.url_known, launch.api_key) == (shape.url, True, shape.key)
    deployment = launch.deployment
    assert deployment.own == Tuning(shape.speculative, shape.share)
    assert (deployment.model, deployment.runtime) == (MODEL, shape.runtime)
    assert deployment.container_name == shape.container


@each(MANAGED)
@pytest.mark.parametrize("tuning", TUNINGS, ids=Tuning.describe)
def test_a_shape_takes_a_tuning_and_nothing_else_changes(shape, tuning):
    unit, read = parse_shape(shape), shape.files.get
    before = inspect_command(unit, shape.inject, read)
    after = inspect_command(retune_command(unit, shape.inject, read, tuning), shape.inject, read)
    assert after.deployment.own == Tuning(tuning.speculative, tuning.share or shape.share)
    assert replace(after.deployment, own=None, fingerprint="", source_digest="") == replace(
        before.deployment, own=None, fingerprint="", source_digest=""
    )
    assert (after.url, after.api_key) == (before.url, before.api_key)


@each(MANAGED)
def test_secrets_are_found_and_never_copied_or_shown(shape):
    unit, read = parse_shape(shape), shape.files.get
    launch = inspect_command(unit, shape.inject, read)
    changed = retune_command(unit, shape.inject, read, TUNINGS[0])
    everything = shape.text + "".join(shape.files.values())
    assert set(launch.secrets) == {secret for secret in (KEY, TOKEN) if secret in everything}
    for secret in (KEY, TOKEN):
        assert secret not in repr(launch) + "".join(describe_command(changed, launch.secrets))
        assert (secret in "".join(format_directives(unit, changed))) == (secret in shape.text)


@each(MANAGED)
def test_the_digest_follows_the_files_beside_the_unit(shape):
    def take(files):
        return inspect_command(parse_shape(shape), shape.inject, files.get).deployment.source_digest

    assert take(shape.files) == take({**shape.files, "/etc/unrelated": "x"})
    for path, text in shape.files.items():
        assert take(shape.files) == take({**shape.files, path: text + "\n\n# a remark\n"})
        assert take(shape.files) != take({**shape.files, path: text.replace("\n", " \n") + " "})


@each(REFUSED)
@pytest.mark.parametrize("inject", ["auto", "command"])
def test_hidden_flags_are_refused_with_what_to_add(shape, inject):
    with pytest.raises(Refusal) as refusal:
        inspect_command(parse_shape(shape), inject, shape.files.get)
    assert refusal.value.finding.reason is Reason.UNIT_NOT_MANAGEABLE
    assert shape.hint in refusal.value.finding.hint


@each(SHAPES)
def test_any_shape_can_be_watched(shape):
    assert guess_endpoint(parse_shape(shape), shape.files.get) == (shape.url, shape.key)
