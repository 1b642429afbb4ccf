import json

import pytest

from tests.harness.box import wait_until

pytestmark = pytest.mark.systemd

UNIT = """[Service]
ExecStart=/usr/local/bin/vllm serve example/target-8b --port 8123 --api-key sesame \\
    --enable-auto-tool-choice --tool-call-parser hermes
"""


def test_bench_reads_the_port_the_key_and_the_tools_from_the_unit(box):
    box.write("/etc/systemd/system/vllm.service", UNIT)
    box.sh("systemctl daemon-reload && systemctl start vllm")
    wait_until(lambda: box.fetch("http://127.0.0.1:8123/v1/models", "sesame"))
    output = box.run("jetspec", "bench", "--json", "--output-tokens", "8").stdout
    assert "tool" in {each["probe"] for each in json.loads(output)["measurement"]["answers"]}
    assert "sesame" not in output
