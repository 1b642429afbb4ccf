import json
import subprocess
import sys

import pytest
import tomli
from jsonschema import Draft202012Validator

from tests.harness.tiers import REPO

MAIN = "import sys; from jetspec.cli.main import main; sys.exit(main())"


def load_validator(document):
    schema = json.loads(subprocess.check_output([sys.executable, "-c", MAIN, "schema", document]))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.fixture(scope="module")
def config():
    return load_validator("config")


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ((REPO / "etc/jetspec.toml").read_text(), True),
        ('[service]\nstart_timeout = "45m"\ntrial_timeout = 90', True),
        ('[speculation]\nenabled = true\nmodel = ["a/b", "c/d"]\n[speculation.extra]\nx = 1', True),
        ("[speculation]\nenabeld = true", False),
        ("[memory]\ngpu_memory_utilization = 80", False),
        ('[verify]\non_marginal = "ask"', False),
    ],
    ids=["shipped", "durations", "drafts", "misspelt", "share", "choice"],
)
def test_the_config_schema_judges_a_file(config, text, is_valid):
    assert config.is_valid(tomli.loads(text)) == is_valid


def test_the_status_schema_requires_what_monitoring_reads():
    required = set(load_validator("status").schema["required"])
    assert {"schema_version", "updated_at_unix", "phase", "health", "serving", "reason"} <= required
