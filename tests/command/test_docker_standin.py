"""The stand-in must be as strict and as stubborn as the real client, or it proves nothing."""

import os
import subprocess
import sys
import uuid

import pytest

from tests.command.install import DOCKER_STANDIN


@pytest.fixture
def docker():
    environment = {**os.environ, "DOCKER_STANDIN_ID": uuid.uuid4().hex, "OUTSIDE": "outside"}

    def start(*args):
        command = [sys.executable, DOCKER_STANDIN, *args]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    yield start
    finish(start("rm", "-f", "one"))


def finish(client):
    output = client.communicate(timeout=60)[0]
    return client.returncode, output


def test_options_end_at_the_image(docker):
    script = 'echo "$A $OUTSIDE $@"; exit 3'
    options = ["--rm", "-ite", "A=/in/a", "-v/out:/in", "--entrypoint=sh"]
    client = docker("run", *options, "image", "-c", script, "sh", "-e", "/in/b")
    assert finish(client) == (3, "/out/a  -e /out/b\n")


def test_a_flag_of_vllms_before_the_image_is_fatal(docker):
    assert finish(docker("run", "--speculative-config", "{}", "image", "true"))[0] == 125


def test_a_container_outlives_its_client_until_it_is_removed(docker):
    client = docker("run", "--rm", "--name", "one", "image", "sh", "-c", "echo up; sleep 300")
    assert client.stdout.readline() == "up\n"
    client.kill()
    finish(client)
    again = ("run", "--rm", "--name", "one", "image", "true")
    assert finish(docker(*again))[0] == 125
    assert finish(docker("rm", "one"))[0] == 1
    assert finish(docker("rm", "-f", "one"))[0] == 0
    assert finish(docker(*again))[0] == 0


def test_without_rm_the_name_stays_taken(docker):
    assert [finish(docker("run", "--name=one", "image", "true"))[0] for _ in range(2)] == [0, 125]
