"""A model hub in a box, which holds back half of a head's weights until /run/flow exists."""

from pathlib import Path

from tests.harness.box import wait_until
from tests.standins import hub

TARGET = "meta-llama/Llama-3.1-8B-Instruct"
HEAD = "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"
TOKEN = 'hub-"token"-$HOME-77c0'
SIZE = 24 << 20
HUB = f"""
import os, time, hub
with hub.run_hub(8080) as fake:
    fake.add({TARGET!r}, hub.TARGET)
    fake.add({HEAD!r}, files={{"model.safetensors": bytes({SIZE})}}, token={TOKEN!r})
    while True:
        fake.stall = None if os.path.exists("/run/flow") else ".safetensors"
        open("/run/hub-is-up", "w").close()
        time.sleep(0.2)
"""


def start_hub(box):
    box.write("/srv/hub/hub.py", Path(hub.__file__).read_text())
    box.write("/srv/hub/serve.py", HUB)
    box.run("systemd-run", "--unit=hub", "python3", "/srv/hub/serve.py")
    wait_until(lambda: box.exists("/run/hub-is-up"))


def is_downloading(status):
    progress = status["progress"]
    return progress and HEAD in progress["step"] and 0 < progress["done"] < progress["total"]
