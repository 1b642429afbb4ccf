"""What monitoring agents see of a real run."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.agent import STATUS, apply_config, validate_status, wait_for_status
from tests.harness.box import wait_until
from tests.harness.tiers import REPO
from tests.package.device import SPECULATE, prepare_device

pytestmark = pytest.mark.package

MONITORING = REPO / "packaging/monitoring"
TEXTFILES = "/var/lib/prometheus/node-exporter"
METRICS = {
    *("health", "serving", "speculating", "status_info", "updated_timestamp_seconds"),
    *("verified_timestamp_seconds", "throughput_gain_ratio", "tpot_drop_ratio"),
    *("acceptance_ratio", "restarts_total", "outage_seconds_total"),
}


def test_the_alert_rules_pass_their_unit_tests(program):
    promtool = program("promtool", "prometheus")
    subprocess.run([promtool, "check", "rules", MONITORING / "alerts.yml"], check=True)
    subprocess.run([promtool, "test", "rules", MONITORING / "alerts.test.yml"], check=True)


def collect_statuses(box, stop):
    """Each distinct content of the file, read every millisecond. A missing file raises."""
    seen, path = set(), box.path(STATUS)
    while not stop.wait(0.001):
        seen.add(path.read_bytes())
    return seen


def scrape_node_exporter(box, exporter):
    box.write("/usr/local/bin/node_exporter", Path(exporter).read_bytes(), mode=0o755)
    box.sh(f"mkdir -p {TEXTFILES}; ln -s /run/jetspec/jetspec.prom {TEXTFILES}/")
    # An instance's file beside it must not clash with it.
    box.sh("echo 'service.unit = \"other\"' >/etc/jetspec/vlm.toml; systemctl start jetspec@vlm")
    box.run("ln", "-s", "/run/jetspec/instances/vlm/jetspec.prom", f"{TEXTFILES}/jetspec-vlm.prom")
    options = ["--collector.disable-defaults", "--collector.textfile"]
    options += [
        f"--collector.textfile.directory={TEXTFILES}",
        "--web.listen-address=127.0.0.1:9100",
    ]
    box.run("systemd-run", "--uid=nobody", "node_exporter", *options)
    page = wait_until(lambda: box.fetch("http://127.0.0.1:9100/metrics"), what="node_exporter")
    assert 'jetspec_health{jetspec_instance="vlm"} 1' in page
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    return {s.name: s for s in samples if not s.labels.get("jetspec_instance")}


def test_a_run_as_a_poller_node_exporter_and_nagios_see_it(box, program):
    promtool = program("promtool", "prometheus")
    exporter = program("prometheus-node-exporter", "prometheus-node-exporter")
    prepare_device(box, {})
    box.run("systemctl", "start", "jetspec")
    wait_for_status(box, phase="settled")

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(collect_statuses, box, stop)
        try:
            status = apply_config(box, SPECULATE)
        finally:
            stop.set()
    polled = [validate_status(json.loads(content)) for content in polling.result()]
    assert {"settled", "measuring", "restarting"} <= {each["phase"] for each in polled}
    assert max(map(len, polling.result())) < 32 * 1024

    samples = scrape_node_exporter(box, exporter)
    assert samples["node_textfile_scrape_error"].value == 0
    assert {f"jetspec_{name}" for name in METRICS} <= samples.keys()
    assert samples["jetspec_status_info"].labels == {"phase": "settled", "reason": "Passed"}
    assert samples["jetspec_restarts_total"].value == 1
    gain = status["verification"]["throughput_gain"]
    assert samples["jetspec_throughput_gain_ratio"].value == pytest.approx(gain, abs=0.001)
    metrics = box.path("/run/jetspec/jetspec.prom").read_bytes()
    subprocess.run([promtool, "check", "metrics"], input=metrics, check=True)

    both = box.run("jetspec", "check", user="nobody", check=False)
    assert both.returncode == 1 and both.stdout.startswith("JETSPEC WARNING - vlm: UnitNotFound")
    box.sh("systemctl stop jetspec@vlm; rm /etc/jetspec/vlm.toml")
    assert box.run("jetspec", "check", user="nobody").stdout.startswith("JETSPEC OK - Passed")
    box.run("systemctl", "stop", "vllm")
    wait_for_status(box, reason="UnitStopped")
    assert box.run("jetspec", "check", user="nobody", check=False).returncode == 2
    box.run("systemctl", "stop", "jetspec")
    assert box.run("jetspec", "check", user="nobody", check=False).returncode == 3
