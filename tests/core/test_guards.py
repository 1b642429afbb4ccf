from dataclasses import replace

import pytest

from jetspec.config.model import Config
from jetspec.core.facts import Deployment, Device, ServerFacts
from jetspec.core.rules import guards
from jetspec.core.rules.runtimes import ORIN_IMAGE, UPSTREAM_IMAGE, has_batch_limit
from jetspec.core.verdict.measurement import Measurement
from jetspec.reasons import Reason

DEVICES = {
    "thor": Device("thor", "38.2.0", "MAXN"),
    "agx-r36": Device("orin-agx", "36.4.3", "MAXN"),
    "agx-r39": Device("orin-agx", "39.2.0", "MAXN"),
    "nx": Device("orin-nx", "36.4.3", "MAXN_SUPER"),
    "nano": Device("orin-nano", "36.4.3", "MAXN_SUPER"),
}
NEW, OLD = ["thor", "agx-r39"], ["agx-r36", "nx", "nano"]
THOR_IMAGE = "ghcr.io/nvidia-ai-iot/vllm:latest-jetson-thor"
SERVER = ServerFacts("m", version="0.32.0", in_flight=0)
NATIVE = Deployment()
every_board = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


def want(force=False, enabled=True, **tables):
    return Config(speculation={"enabled": enabled, "force": force}, **tables)


def container(image):
    return Deployment(runtime="container", image=image, container_name="vllm")


def judge(rule, config=None, device=DEVICES["thor"], deployment=NATIVE, server=SERVER):
    checks = guards.check_service(config or want(), device, deployment, server)
    (check,) = (check for check in checks if check.rule == rule)
    return check


def assert_result(check, result, reason):
    assert check.result == result
    assert (check.finding and check.finding.reason) == (None if result == "ok" else reason)
    assert result != "refuse" or check.finding.hint


@pytest.mark.parametrize("name", DEVICES)
def test_nvidias_recipe_passes_every_rule(name):
    deployment = container(UPSTREAM_IMAGE if name in NEW else ORIN_IMAGE)
    checks = guards.check_service(want(), DEVICES[name], deployment, SERVER)
    assert {check.result for check in checks} == {"ok"}
    assert deployment.image in guards.describe_runtime(DEVICES[name])
    assert guards.starting_depth(DEVICES[name]) == (5 if name == "thor" else 3)


def test_off_a_jetson_there_is_only_a_warning():
    checks = guards.check_service(want(), Device(), container(ORIN_IMAGE), SERVER)
    found = [(check.result, check.finding.reason) for check in checks if check.finding]
    assert found == [("warn", Reason.UNSUPPORTED_BOARD)]
    assert guards.starting_depth(Device()) == 3


@pytest.mark.parametrize(
    ("name", "deployment", "version", "result"),
    [
        (name, deployment, version, result)
        for names, deployment, version, result in [
            (NEW, NATIVE, "0.20.0", "ok"),
            (NEW, NATIVE, "0.19.9+cu130", "refuse"),
            (NEW, NATIVE, "1.0.0", "ok"),
            (NEW, NATIVE, "0.1.dev1+g1234", "warn"),
            (NEW, NATIVE, None, "warn"),
            (NEW, container(UPSTREAM_IMAGE), "0.19.0", "refuse"),
            (NEW, container("vllm/vllm-openai:v0.19.1"), None, "refuse"),
            (NEW, container("mirror:5000/vllm/vllm-openai@sha256:ab"), None, "ok"),
            (["thor"], container(ORIN_IMAGE), "0.32.0", "refuse"),
            (["agx-r39"], container(ORIN_IMAGE), "0.19.0", "warn"),
            (NEW + OLD, container("example/my-vllm:1"), "0.32.0", "warn"),
            (["thor"], container(THOR_IMAGE), "0.32.0", "warn"),
            (["agx-r39", *OLD], container(THOR_IMAGE), "0.32.0", "refuse"),
            (OLD, container(ORIN_IMAGE), "0.16.0", "ok"),
            (OLD, container(UPSTREAM_IMAGE), "0.32.0", "warn"),
            (OLD, NATIVE, "0.32.0", "warn"),
            (OLD, Deployment(runtime="hidden"), "0.16.0", "warn"),
        ]
        for name in names
    ],
)
def test_runtime(name, deployment, version, result):
    facts = DEVICES[name], deployment, replace(SERVER, version=version)
    assert_result(judge("runtime", want(), *facts), result, Reason.WRONG_RUNTIME)
    forced = "warn" if result == "refuse" else result
    assert_result(judge("runtime", want(force=True), *facts), forced, Reason.WRONG_RUNTIME)


@pytest.mark.parametrize(("l4t", "result"), [("38.9.0", "warn"), ("39.0.0", "ok"), (None, "warn")])
def test_upstream_suits_an_orin_from_r39(l4t, result):
    check = judge("runtime", want(), Device("orin-agx", l4t), container(UPSTREAM_IMAGE))
    assert_result(check, result, Reason.WRONG_RUNTIME)


@every_board
@pytest.mark.parametrize(
    ("streams", "force", "result"),
    [
        (2, False, "ok"),
        (3, False, "warn"),
        (7, False, "warn"),
        (8, False, "refuse"),
        (8, True, "warn"),
    ],
)
def test_concurrency(device, streams, force, result):
    check = judge("concurrency", want(force, workload={"concurrency": streams}), device)
    assert_result(check, result, Reason.HIGH_CONCURRENCY)


@every_board
@pytest.mark.parametrize(
    ("mode", "result"), [("MAXN", "ok"), ("MAXN_SUPER", "ok"), (None, "ok"), ("MODE_30W", "warn")]
)
def test_power_mode(device, mode, result):
    check = judge("power mode", want(), replace(device, power_mode=mode))
    assert_result(check, result, Reason.POWER_MODE)


@every_board
@pytest.mark.parametrize(
    ("request_", "result"),
    [
        ({"temperature": 0.7, "min_p": 0, "logit_bias": {}}, "ok"),
        ({"min_p": 0.05}, "refuse"),
        ({"min_p": 0.05, "temperature": 0}, "ok"),
        ({"logit_bias": {"5": 1}}, "refuse"),
        ({"ignore_eos": True}, "warn"),
    ],
)
def test_request_parameters(device, request_, result):
    check = judge("request parameters", want(workload={"request": request_}), device)
    assert_result(check, result, Reason.REQUEST_PARAMETERS)


@pytest.mark.parametrize(
    ("available", "force", "result"),
    [(2.0, False, "ok"), (1.99, False, "refuse"), (1.99, True, "warn"), (None, False, "ok")],
)
def test_headroom(available, force, result):
    assert_result(guards.check_headroom(want(force), available), result, Reason.LOW_MEMORY)


@pytest.mark.parametrize(
    ("fraction", "config", "result"),
    [
        (0.0, want(), "ok"),
        (0.5, want(), "ok"),
        (0.51, want(), "warn"),
        (0.76, want(), "warn"),
        (0.77, want(), "refuse"),
        (1.0, want(force=True), "warn"),
        (0.9, want(verify={"on_marginal": "keep"}), "warn"),
        (0.91, want(verify={"on_marginal": "keep"}), "refuse"),
        (0.4, want(verify={"min_throughput_gain": 2}), "refuse"),
    ],
)
def test_bottleneck(fraction, config, result):
    check = guards.check_bottleneck(config, Measurement((), prefill_fraction=fraction))
    assert_result(check, result, Reason.PREFILL_BOUND)


@pytest.mark.parametrize("enabled", [False, None])
def test_no_rule_blocks_the_off_switch_or_a_new_share(enabled):
    config = want(enabled=enabled, workload={"concurrency": 16})
    checks = [
        *guards.check_service(config, DEVICES["thor"], container(ORIN_IMAGE), SERVER),
        guards.check_headroom(config, 0.1),
        guards.check_bottleneck(config, Measurement((), prefill_fraction=0.99)),
    ]
    assert {check.result for check in checks} == {"ok"}


def test_warnings_about_the_deployment():
    unnamed = replace(container(UPSTREAM_IMAGE), container_name=None)
    assert_result(judge("container", deployment=unnamed), "warn", Reason.UNNAMED_CONTAINER)
    silent = replace(SERVER, in_flight=None)
    assert_result(judge("metrics", server=silent), "warn", Reason.NO_METRICS)
    assert judge("metrics", server=None).result == "ok"


@pytest.mark.parametrize(
    ("asked", "result"),
    [
        ({}, "warn"),
        ({"model": ["/m", "org/head"]}, "warn"),
        ({"model": "/m"}, "ok"),
        ({"method": "ngram"}, "ok"),
        ({"method": "mtp"}, "ok"),
    ],
)
def test_no_means_to_download_matters_only_for_a_draft_on_the_hub(asked, result):
    config = Config(speculation={"enabled": True, **asked})
    check = judge("download", config, deployment=Deployment(can_fetch=False))
    assert_result(check, result, Reason.DRAFT_NOT_FETCHED)


def test_batch_limit():
    versions = ["0.20.2", "0.31.9", "0.32.0+cpu", "1.0", None, "dev"]
    assert [v for v in versions if has_batch_limit(v)] == ["0.32.0+cpu", "1.0"]
