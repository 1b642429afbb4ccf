"""One case's equipment: its vLLM, the real daemon, the plain client, and a record of them all."""

import itertools
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import tomli_w

from jetspec.core.state.effects import Restart, SetOverride
from jetspec.daemon.logs import configure_logs
from jetspec.daemon.process import Daemon
from jetspec.demo.child import ChildService
from jetspec.host.files import write_file
from jetspec.host.history import read_records
from jetspec.host.locations import Locations
from jetspec.tuning import Tuning
from tests.gpu.client import Client
from tests.gpu.prompts import Prompts

FLAGS = "--load-format toy --max-num-seqs 16 --max-num-batched-tokens 2048 --host 127.0.0.1"
SAME_GRAPHS = "--max-cudagraph-capture-size 144"
"""Every depth then has the same key in the compile cache."""

KV_BYTES, DRAFT_LAYERS = 4096, 4
"""For one token in one layer. vLLM cannot size its cache beside other servers."""

_COMPILED = "torch_compile_cache/torch_aot_compile"
_COMPILE_TIME = re.compile(r"torch.compile (?:took|takes) ([\d.]+) s in total")


class Rig(ChildService):
    """Stands in for systemd. A start returns only once the GPU is this case's alone.

    The plain client times each server when jetspec has done with it, so it warms nothing up.
    """

    def __init__(
        self,
        stage,
        folder,
        turns,
        port,
        context=8192,
        kv_tokens=16384,
        own_cache=False,
        flags=SAME_GRAPHS,
    ):
        self.stage, self.folder, self.prompts = stage, folder, Prompts(stage.models / "words.json")
        self.record = {"starts": [], "statuses": {}}
        self.traffic = {}
        """By name, what the plain client times on each server."""

        self.busy_with = None
        """Traffic that is sent all the while that jetspec has a server."""

        self.neighbour = None
        """A context to enter at the first restart. The case keeps the GPU from then on."""

        self._turns, self._status = turns, None
        self._clients, self._neighbours = ExitStack(), ExitStack()
        self._cache, self._own_cache = stage.folder / "caches" / folder.name, own_cache
        model = str(stage.models / "target")
        self.client = Client(f"http://127.0.0.1:{port}", model)
        kv_bytes = kv_tokens * KV_BYTES * (stage.machine["layers"] + DRAFT_LAYERS)
        sizes = f"--max-model-len {context} --kv-cache-memory-bytes {kv_bytes}"
        rest = f"--gpu-memory-utilization {stage.share} --port {port}"
        words = f"{FLAGS} {flags} {sizes} {rest}".split()
        variables = {"VLLM_CACHE_ROOT": str(self._cache), "VLLM_PORT": str(port + 1)}
        variables |= stage.list_variables(folder)
        argv = [str(stage.folder / "vllm"), "serve", model, *words]
        super().__init__(argv, os.environ | variables, folder)

    def serve(self, speculative):
        """Start a server with no daemon, and time it."""
        super().apply(SetOverride(Tuning(speculative, self.stage.share)), None, None)
        self._start()
        self.require_server()
        self._finish_with_server()

    def run_daemon(self, config, afterwards=lambda: None):
        """Run jetspec on this file until it has settled, and on while `afterwards` runs."""
        path = self.folder / "jetspec.toml"
        path.write_text(tomli_w.dumps(config))
        locations = Locations(path, self.folder / "state", self.folder / "run", Path("/"))
        daemon = Daemon(locations, self)
        configure_logs("debug")

        def operate():
            try:
                self.await_status("verdict", lambda status: status["phase"] == "settled")
                self._clients.close()
                afterwards()
                self.record["runs"] = read_records(locations.history_dir)
                self.record["serving"] = self.client.is_healthy()
                self._finish_with_server()
            finally:
                daemon.stop()

        self._start()
        self.require_server()
        with ThreadPoolExecutor(1) as pool:
            operator = pool.submit(operate)
            daemon.run(self._follow)
        operator.result()

    def await_status(self, name, is_awaited, seconds=float("inf")):
        """Record the first status that is awaited, or the latest when time runs out."""
        deadline = time.monotonic() + seconds
        while not (self._status and is_awaited(self._status)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.record["statuses"][name] = self._status
        self.say(f"{name}: {self._status['reason']}: {self._status['message']}")

    def time_traffic(self, *names):
        """Time this traffic, or all, on the running server, unless that is done."""
        timings = self.record["starts"][-1]["timings"]
        for name in names or self.traffic:
            if name not in timings:
                timings[name] = self.client.time(self.traffic[name])
                self.say(f"{name}: {timings[name]}")

    def send_until_restart(self, traffic):
        self._clients.enter_context(self.client.keep_sending(traffic))

    def require_server(self):
        if not self.record["starts"][-1]["up"]:
            raise RuntimeError(f"vLLM did not start. Its log ends:\n{self.read_log()[-3000:]}")

    def say(self, text):
        seconds = time.monotonic() - self.stage.began
        print(f"{seconds:4.0f} s  {self.folder.name}: {text}", flush=True)
        write_file(self.folder / "record.json", json.dumps(self.record).encode(), durable=False)

    def close(self):
        self._neighbours.close()
        self._turns.share()
        self._stop()

    def apply(self, effect, config, device):
        if isinstance(effect, Restart):
            self._finish_with_server()
        super().apply(effect, config, device)

    def recover(self):
        """Leave the server to `_start` or `close`, which stop it when nobody is measuring."""

    def _follow(self, status):
        self._status = status.model_dump(mode="json")

    def _finish_with_server(self):
        self._clients.close()
        if self._process and self._process.poll() is None:
            if self._starts == 1 or self.record["starts"][-1]["speculative"]:
                self.time_traffic()
            self.log.with_suffix(".prom").write_text(self.client.http.get("/metrics").text)

    def _stop(self):
        super().recover()
        (self.folder / "server.pid").unlink(missing_ok=True)

    def _start(self):
        is_crowded = self.neighbour and self._starts
        if not is_crowded:
            self._turns.share()
        self._stop()
        if is_crowded and self._starts == 1:
            self._neighbours.enter_context(self.neighbour)
        self._borrow_compiled()
        began = time.monotonic()
        super()._start()
        (self.folder / "server.pid").write_text(str(self._process.pid))
        while self._process.poll() is None and not self.client.is_healthy():
            time.sleep(0.1)
        start = describe_start(self._process.args, self.log.read_text(errors="replace"))
        start |= {"up": self._process.poll() is None, "seconds": round(time.monotonic() - began, 1)}
        self.record["starts"].append(start | {"timings": {}})
        name = Tuning(start["speculative"]).describe()
        self.say(f"{name} {'is up' if start['up'] else 'failed'} after {start['seconds']} s")
        self._turns.take()
        if start["up"] and self.busy_with:
            self.send_until_restart(self.busy_with)

    def _borrow_compiled(self):
        """Link to what other cases have compiled. One shared cache would race between starts."""
        shared = self.stage.cache / "modelinfos"
        for folder in (shared, self._cache / _COMPILED):
            folder.mkdir(parents=True, exist_ok=True)
        links = {self._cache / shared.name: shared}
        for model in () if self._own_cache else self._cache.parent.glob(f"*/{_COMPILED}/*/*/model"):
            links[self._cache / _COMPILED / model.parents[1].name] = model.parents[1].resolve()
        for link, target in links.items():
            with suppress(FileExistsError):
                link.symlink_to(target)


def describe_start(argv, log):
    """Return what a start was asked for, and what its log says of the compile cache."""
    flags = dict(itertools.pairwise(argv))
    return {
        "speculative": json.loads(flags.get("--speculative-config", "null")),
        "share": float(flags["--gpu-memory-utilization"]),
        "cache_keys": re.findall(r"AOT compil.*/torch_aot_compile/(\w{8})", log),
        "cache_misses": log.count("saved AOT compiled function"),
        "compile_seconds": round(sum(map(float, _COMPILE_TIME.findall(log))), 1),
    }
