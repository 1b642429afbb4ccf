"""Check what jetspec relies on against the source of a vLLM release.

    python -m tests.vllm.source RELEASE...

A RELEASE is a version, which pip downloads, or a wheel. It exits 1 if anything is amiss.
"""

import argparse
import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jetspec.command.arguments import SHARE, SPECULATIVE
from jetspec.config.model import KNOWN_METHODS, Config
from jetspec.core.drafts.objections import Setting, find_depth_ceiling, warn_of_lossy_sampling
from jetspec.core.drafts.options import BATCH_LIMIT, Option, build_speculative
from jetspec.core.facts import Deployment, Device, ModelReport
from jetspec.core.rules.runtimes import (
    has_batch_limit,
    has_quantized_head,
    is_older,
    lacks_async,
    lacks_method,
    parse_version,
)
from jetspec.demo.simulator import releases
from jetspec.host.models.catalogue import read_catalogue
from jetspec.reasons import Reason
from jetspec.server import metrics
from jetspec.server.failures import read_failure

OOM, DRAFT, REJECTED = Reason.OUT_OF_MEMORY, Reason.DRAFT_UNAVAILABLE, Reason.CONFIG_REJECTED
FLAGS = (
    *(SPECULATIVE, SHARE, "--async-scheduling", "--kv-cache-memory-bytes", "--download-dir"),
    *("--max-num-seqs", "--max-num-batched-tokens"),
)
# Keys that only some releases have.
NEWER_KEYS = (BATCH_LIMIT, releases.QUANTIZED_HEAD, "disable_eagle_block_drop")
LOSSLESS_SAMPLING = {"standard", "strict", "probabilistic", "block"}
CACHE_LABELS = ("gpu_memory_utilization", "block_size", "num_gpu_blocks")
# Words of an error, and how jetspec must read the whole message that holds them.
ERRORS = {
    "on startup is less than desired GPU memory utilization": (OOM, "lower"),
    "No available memory for the cache blocks": (OOM, "raise"),
    "cache is needed, which is larger than": (OOM, "raise"),
    "exceeds available Mamba cache": (OOM, "raise"),
    "Cannot auto-fit max_model_len": (OOM, "raise"),
    "Error in memory profiling": (OOM, "again"),
    "Invalid repository ID or local directory": (DRAFT, "back"),
    "same vocabulary size": (DRAFT, "back"),
    "does not support EAGLE3 interface": (REJECTED, "back"),
}
# These tell the stages of a log apart.
LINES = (
    "encountered a fatal error",
    "failed to start",
    "WorkerProc hit an",
    "See root cause above",
    "Failed core proc(s): ",
)


@dataclass
class Source:
    version: str
    files: dict[str, str]

    def list_strings(self, word):
        """The string literals of the files that hold `word`, with 1.5 for each {field}."""
        for text in self.files.values():
            if word in text:
                yield from _list_strings(ast.parse(text))

    def has_string(self, phrase):
        return next((s for s in self.list_strings(_pick_word(phrase)) if phrase in s), None)

    def list_fields(self, path, name):
        nodes = ast.walk(ast.parse(self.files.get(path, "")))
        bodies = (n.body for n in nodes if isinstance(n, ast.ClassDef) and n.name == name)
        return {n.target.id for body in bodies for n in body if isinstance(n, ast.AnnAssign)}

    @cached_property
    def methods(self):
        return self.list_literals(r"Types$|^SpeculativeMethod$")

    def list_literals(self, pattern):
        """The values of the speculative config's Literal types whose names match."""
        tree = ast.parse(self.files.get("vllm/config/speculative.py", ""))
        literals = (n for n in tree.body if isinstance(n, ast.Assign) and _is_literal(n.value))
        named = (n for n in literals if re.search(pattern, n.targets[0].id))
        return {text for node in named for text in _list_strings(node)}


def _is_literal(node):
    return isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == "Literal"


def _pick_word(phrase):
    """A message may be broken over lines anywhere between words."""
    return max(phrase.split(), key=len)


def _list_strings(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(n.value if isinstance(n, ast.Constant) else "1.5" for n in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from _list_strings(child)


def check_metrics(source):
    names = set(source.list_strings('"vllm:'))
    for name in metrics.NAMES:
        # Prometheus's client adds these endings.
        if not {f"vllm:{name}", "vllm:" + re.sub(r"_(total|sum|count|bucket)$", "", name)} & names:
            yield f"no metric is named vllm:{name}"
    labels = source.list_fields("vllm/config/cache.py", "CacheConfig")
    yield from (f"cache_config_info has no {each}" for each in CACHE_LABELS if each not in labels)


def check_keys(source):
    fields = source.list_fields("vllm/config/speculative.py", "SpeculativeConfig")
    options = [Option("ngram"), Option("eagle3", "a/draft")] + [
        Option(entry.method, entry.model, extra=entry.extra)
        for entry in read_catalogue().entries
        if not is_older(source.version, entry.min_vllm_version)
    ]
    keys = {key for option in options for key in build_speculative(option, 3, {})}
    yield from (f"{SPECULATIVE} has no key {key}" for key in sorted(keys - fields))
    if has_quantized_head(source.version) != (releases.QUANTIZED_HEAD in fields):
        yield f"runtimes.py is wrong about {releases.QUANTIZED_HEAD}"
    if has_batch_limit(source.version) and BATCH_LIMIT not in fields:
        yield f"runtimes.py is wrong about {BATCH_LIMIT}"
    for key in NEWER_KEYS:
        if releases.has_key(parse_version(source.version), key) != (key in fields):
            yield f"the simulator is wrong about whether it has {key}"
    flags = set(source.list_strings("add_argument"))
    yield from (f"there is no flag {flag}" for flag in FLAGS if flag not in flags)


def check_methods(source):
    for method in KNOWN_METHODS:
        if method != "auto" and lacks_method(source.version, method) == (method in source.methods):
            yield f"runtimes.py is wrong about whether it has {method}"
    if lacks_async(source.version, "ngram") != bool(source.has_string("scheduling is only supp")):
        yield "runtimes.py is wrong about ngram beside --async-scheduling"


def check_sampling(source):
    if not (kinds := source.list_literals("^RejectionSampleMethod$")):
        yield "rejection_sample_method has no list of values"
    for kind in sorted(kinds - LOSSLESS_SAMPLING):
        if not warn_of_lossy_sampling({"rejection_sample_method": kind}):
            yield f"rejection_sample_method {kind} is new: see whether it changes answers"


def check_depth_ceiling(source):
    served = ModelReport("a/model", "unknown")
    setting = Setting(Config(), Device(), served, None, source.version, Deployment())
    has_ceiling = source.has_string("decrease num_speculative_tokens or max_num_seqs")
    if bool(find_depth_ceiling(setting, "dflash")) != bool(has_ceiling):
        yield "objections.py is wrong about whether max_num_seqs limits DFlash's depth"


def check_quantized_head(source):
    if is_older(source.version, "0.33"):
        return
    formats = rf'{releases.QUANTIZED_HEAD}: Literal\["fp8", "nvfp4"\]'
    if not re.search(formats, source.files["vllm/config/speculative.py"]):
        yield f"the formats of {releases.QUANTIZED_HEAD} have changed"
    for phrase in ("lm_head copy needs an unquantized", "needs a drafter that shares the"):
        if read_error(source.has_string(phrase) or "") != (REJECTED, "back"):
            yield f"the error that says {phrase!r} is gone or misread"


def check_log(source):
    yield from (f"no log line says {line!r}" for line in LINES if not source.has_string(line))
    for phrase, expected in ERRORS.items():
        if not (message := source.has_string(phrase)):
            yield f"no error says {phrase!r}"
        elif read_error(message) != expected:
            yield f"this error is misread: {message}"
    # New errors too: whatever advises moving the share must be read as a lack of memory.
    advice = re.compile(r"(?i)(in|de)creas(e|ing)\W+gpu.memory.utilization")
    for text in (text for text in source.files.values() if advice.search(text)):
        raised = (n.exc for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Raise) and n.exc)
        for message in (each for node in raised for each in _list_strings(node)):
            if (said := advice.search(message)) and read_error(message) != (
                OOM,
                "raise" if said[1].lower() == "in" else "lower",
            ):
                yield f"this error is misread: {message}"


def read_error(message):
    failure = read_failure(f"ValueError: {' '.join(message.split())}", 1, None)
    return failure.finding.reason, failure.remedy


def list_problems(source):
    checks = (
        check_metrics,
        check_keys,
        check_methods,
        check_sampling,
        check_depth_ceiling,
        check_quantized_head,
        check_log,
    )
    return [problem for check in checks for problem in check(source)]


def read_wheel(path):
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if name.endswith(".py")]
        return Source(path.name.split("-")[1], {name: wheel.read(name).decode() for name in names})


def read_release(release):
    if release.endswith(".whl"):
        return read_wheel(Path(release))
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        if subprocess.run([*pip, "--only-binary=:all:", f"vllm=={release}"]).returncode:
            sys.exit(f"pip could not download vLLM {release}.")
        return read_wheel(next(Path(folder).glob("*.whl")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+", metavar="RELEASE")
    failed = False
    for source in map(read_release, parser.parse_args().releases):
        problems = list_problems(source)
        print(f"vLLM {source.version}:", *(problems or ["clean"]), sep="\n  " if problems else " ")
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
