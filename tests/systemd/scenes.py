"""A rig for chains of failures in one box.

A chain first keeps depth 3, whose stored baseline then serves every later run. Its candidates
have depth 4, which is how a fault tells them from the kept command.
"""

import hashlib
import itertools
import json
import subprocess
from contextlib import contextmanager

from tests.harness.agent import CONFIG, STATUS, validate_status
from tests.harness.box import wait_until
from tests.systemd.rig import NGRAM, TRIAL, Rig, read_tuning, render_config, render_unit

STATE = "/var/lib/jetspec/state.json"
ALWAYS = "Restart=always\nRestartSec=0.2\nStartLimitInterval=0"
OWN = (None, 0.8)
_CLIENT = """\
import json, os, sys, threading, urllib.request
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
body = {"model": "example/model", "prompt": "one two", "stream": True, "ignore_eos": True,
        "max_tokens": int(sys.argv[1])}
request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", json.dumps(body).encode(),
                                 {"Content-Type": "application/json"})
reply = urllib.request.urlopen(request)
reply.readline()
print("begun", flush=True)
sys.exit(b"[DONE]" not in reply.read())
"""


def on_trial(kind, **conditions):
    """A fault that strikes candidates, and spares the kept command."""
    return {"kind": kind, "min_depth": 4, **conditions}


def name_trial(status):
    trial = status["progress"] and status["progress"]["trial"]
    return trial and trial["purpose"]


class Scene(Rig):
    def __init__(self, box, **options):
        super().__init__(box, **options)
        self._serial = itertools.count(5)
        self._counted = 1

    def keep(self, service="", unit=None, **tables):
        """Starts both units, and returns the speculation that passed."""
        status = self.start(unit or render_unit(service=service), speculation=NGRAM, **tables)
        assert (status["reason"], self.take_restarts()) == ("Passed", 1), status
        return self.read_process()

    def make_candidate(self, depth=4):
        """One that no remembered verdict applies to."""
        extra = {"prompt_lookup_max": next(self._serial)}
        return {**NGRAM, "num_speculative_tokens": depth, "extra": extra}

    def ask(self, **tables):
        """Saves the file and has it read at once; returns a test for a status about it."""
        text = render_config(**tables)
        self.box.write(CONFIG, text)
        self.systemctl("reload", "jetspec")
        digest = hashlib.sha256(text.encode()).hexdigest()
        return lambda status: status["config"]["sha256"] == digest

    def wait_for(self, accept=lambda status: True, **fields):
        """Checks only the status that it returns against the schema, since that is slow."""

        def find():
            status = json.loads(self.box.read(STATUS))
            return fields.items() <= status.items() and accept(status) and status

        try:
            return validate_status(wait_until(find, 120, f"a status with {fields}", 0.05))
        except TimeoutError as late:
            raise AssertionError(f"{late}; the last was {self.read_status()}") from None

    def settle(self, **tables):
        return self.wait_for(self.ask(**tables), phase="settled")

    def hold_trial(self, **tables):
        """Leaves a candidate serving, and being measured for as long as the profile stands."""
        # Only in later starts, since what runs now is measured first and may have that depth too.
        first = len(self.list_starts()) + 1
        later = list(range(first, first + 10))
        self.set_profile(faults=[on_trial("hang", after_requests=2, starts=later)])
        tables = {"speculation": self.make_candidate(), "verify": {"watch_interval": 60}, **tables}
        self.ask(**tables)
        self.wait_for_trial()
        return tables

    def wait_for_trial(self):
        def is_measured():
            self.wait_for(lambda status: name_trial(status) == "speculate", reason="Measuring")
            running = self.read_process()
            return running and running[0] and running[0]["num_speculative_tokens"] == 4

        wait_until(is_measured, 120, "a candidate to be measured")
        assert self.box.exists(TRIAL)

    def take_restarts(self):
        """The starts of the server since this was last asked."""
        before, self._counted = self._counted, len(self.list_starts())
        return self._counted - before

    def read_process(self):
        """The speculation and the share of the unit's main process; None if there is none."""
        try:
            argv = self.box.read(f"/proc/{self.box.show('vllm', 'MainPID')}/cmdline").split("\0")
        except OSError:
            return None
        return read_tuning(argv) if "jetspec.demo.simulator" in argv else None

    def wait_for_process(self, tuning):
        """Also until it has counted itself among the starts."""

        def is_running():
            return self.read_running() == tuning and self.read_process() == tuning

        wait_until(is_running, 60, f"vLLM to run {tuning}")

    def read_history(self, *run):
        return json.loads(self.jetspec("history", "--json", *run).stdout)

    def read_record(self, status):
        return json.loads(self.box.read(f"/var/lib/jetspec/runs/{status['run']['id']:06d}.json"))

    def kill(self, unit, signal="KILL"):
        self.systemctl("kill", "--kill-who=main", f"--signal={signal}", unit)

    @contextmanager
    def hold_request(self, tokens=8000):
        """A client with an answer under way, until the block ends. It exits 0 on a whole one."""
        command = self.box.command("python3", "-IS", "-c", _CLIENT, tokens)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **pipes) as client:
            assert client.stdout.readline() == b"begun\n"
            yield client
