"""Read why a vLLM process ended from the log of that one run.

The last line is usually a generic "Engine core initialization failed". The cause is further up,
among healthy lines that mention errors and tracebacks that quote the source of other errors.
Sentences change with each release, so beside the known ones it goes by kind: what an error advises
about the memory share, its type, and whether it arose while the configuration was validated.
"""

import math
import re
import signal
from dataclasses import dataclass
from typing import Literal

from jetspec.config.model import KNOWN_METHODS
from jetspec.core.facts import Failure
from jetspec.reasons import Finding, Reason

MAX_LINE = 400
_MAX_RAW_LINE = 4000
_SHARE_MARGIN = 0.01
"""Free memory drifts between one start and the next."""

_MEM_TUNE = "NVIDIA's jetson-inference-mem-tune helps to size it"
_LOWER_HINT = (
    "Stop other programs that hold memory, or lower memory.gpu_memory_utilization or "
    f"--max-model-len, or list a smaller draft; {_MEM_TUNE}."
)
_RAISE_HINT = (
    "Lower --max-model-len or memory.draft_reserve, list a smaller draft, or free memory and "
    f"raise memory.gpu_memory_utilization; {_MEM_TUNE}."
)
_AGAIN_HINT = f"Keep other programs from taking or freeing memory while vLLM starts; {_MEM_TUNE}."
_RUNTIME_HINT = (
    "Choose another method, or another vLLM: 0.20 or later (vllm/vllm-openai) on Thor and on Orin "
    "from L4T r39, and the NVIDIA-AI-IOT image on older Orin."
)


@dataclass(frozen=True)
class _Rule:
    pattern: str
    reason: Reason
    remedy: Literal["lower", "raise", "again", "back"]
    summary: str
    hint: str


_RAN_OUT = _Rule(
    # PyTorch, the driver and Triton each put other words between these.
    r"\bCUDA\b.{0,20}out of memory|OutOfMemoryError|^MemoryError"
    r"|GPU driver error 2\b|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED|std::bad_alloc"
    # On a Jetson, PyTorch trips over NVML while it words its own out-of-memory error.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator"
    r"|Failed core proc\(s\): \{.*: -9\b",
    Reason.OUT_OF_MEMORY,
    "lower",
    "vLLM ran out of memory",
    _LOWER_HINT,
)
_REJECTED = _Rule(
    r"validation errors? for \w*Config|unrecognized arguments|cannot be converted"
    r"|--speculative-config.* mutually exclusive|error: argument --",
    Reason.CONFIG_REJECTED,
    "back",
    "vLLM rejected its arguments",
    "Correct what the error names: in speculation.method, in [speculation.extra] or in the unit.",
)
_LACKING = _Rule(
    r"unrecognized arguments:.* --speculative-config|is not supported yet"
    rf"|Unsupported speculative method|Input should be .*input_value='({'|'.join(KNOWN_METHODS)})'",
    Reason.CONFIG_REJECTED,
    "back",
    "This vLLM lacks what the command needs",
    _RUNTIME_HINT,
)
_THE_SHARE = r"\W{1,4}(?i:[GC]PU.memory.utilization)"

# In order: a bad draft is reported inside the validation error of a rejected flag.
_START_RULES = (
    _Rule(
        r"on startup is less than (desired [GC]PU memory utilization|the engine's budget)"
        r"|less than requested memory for kv \((?!-|0\.0+/)"
        rf"|Error: .*[Dd]ecreas(e|ing){_THE_SHARE}",
        Reason.OUT_OF_MEMORY,
        "lower",
        "--gpu-memory-utilization asks for more memory than is free",
        _LOWER_HINT,
    ),
    _Rule(
        r"No available memory for the cache blocks|KV cache is needed, which is larger than"
        r"|requested memory for kv \(|Externally held weights .* exceed the desired"
        r"|exceeds available Mamba cache|Cannot auto-fit max_model_len"
        rf"|Error: .*[Ii]ncreas(e|ing){_THE_SHARE}",
        Reason.OUT_OF_MEMORY,
        "raise",
        "--gpu-memory-utilization leaves too little for the KV cache",
        _RAISE_HINT,
    ),
    _Rule(
        r"Error in memory profiling",
        Reason.OUT_OF_MEMORY,
        "again",
        "Another process moved memory while vLLM measured it",
        _AGAIN_HINT,
    ),
    _RAN_OUT,
    _Rule(
        r"\bninja\b.* (exit status|code=?) ?137|FAILED: \[code=137\]|(nvcc|cicc|cc1plus)\b.*Killed"
        r"|Killed signal terminated program",
        Reason.OUT_OF_MEMORY,
        "lower",
        "A kernel's build ran out of memory",
        "Set MAX_JOBS=2 in the unit's environment, so that fewer compilers run at once.",
    ),
    _Rule(
        r"(?i:MTP).* weights missing from checkpoint|Missing MTP checkpoint weight",
        Reason.DRAFT_UNAVAILABLE,
        "back",
        "The checkpoint lacks its MTP head",
        "Serve a build that kept the head when it was quantized, or choose another method.",
    ),
    _Rule(
        r"Invalid repository ID or local directory",
        Reason.DRAFT_UNAVAILABLE,
        "back",
        "vLLM could not find the model",
        "Check speculation.model: a repo id that the service can reach, or a path as it sees it.",
    ),
    _Rule(
        r"Cannot access gated repo",
        Reason.DRAFT_UNAVAILABLE,
        "back",
        "The model is gated",
        "Accept its licence on the hub, and give the service an HF_TOKEN of that account.",
    ),
    _Rule(
        r"same vocabulary size",
        Reason.DRAFT_UNAVAILABLE,
        "back",
        "The draft does not fit the model",
        "Set speculation.model to a draft with the same vocabulary as the served model.",
    ),
    _Rule(
        r"--per-request-spec-decode-metrics requires speculative decoding",
        Reason.CONFIG_REJECTED,
        "back",
        "vLLM has a flag that works only with speculation",
        "Remove --per-request-spec-decode-metrics from the unit: with it, vLLM does not start "
        "without speculation.",
    ),
    _LACKING,
    _REJECTED,
)
_NO_PACKAGE = re.compile(r"(Import|ModuleNotFound)Error\b")
_UNSUPPORTED = re.compile(
    r"^NotImplementedError\b|^(Value|Runtime|Assertion|Type)Error: (?!CUDA)"
    r".*(?i:unsupported|(not|only) (yet |currently )?(support|compatible)|incompatible)"
    r"|^ValueError: .*(draft_lm_head_quantization|lm_head copy) needs"
)
_VALIDATING = re.compile(r'File ".*", line \d+, in (create_engine_config|create_\w+_config)\b')
_OUT_OF_REACH = re.compile(r"[\w.]*(OS|Connect\w*|Timeout|HTTP\w*|NotFound)Error\b")

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:[\w.-]+ +\| ?)?(?:\([\w:.-]+ pid=\d+\) ?)*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>[A-Z]+) \d\d-\d\d [\d:.]+ (?:\[[^\]]*\]|\S+\]) ?)?"
)
_EXCEPTION = re.compile(r"(?:[\w.]+\.)?\w*(?:Error|Exception)(?:: |$)|\S+: error: ")
_PASSED_ON = re.compile(r"root cause|EngineDeadError|EngineGenerateError|CancelledError")
_SERVED = re.compile(r'Application startup complete|HTTP/1\.1" 200')
_FATAL = re.compile(r"encountered a fatal error|failed to start|WorkerProc hit an exception")
_NATIVE_CRASH = re.compile(r"Segfault encountered|Fatal Python error|terminate called|core dumped")
_CLEAN_UP = re.compile(r"(?i)no such container|no container with (name or ID|ID or name)")
"""What Docker and Podman say when the unit removes a container that is already gone."""

_LAUNCHER = re.compile(r"^docker: |^Error response|not found$|No such file|denied$")
_SECRET = re.compile(r"(--(?:api[-_]key|hf[-_]token)[= ])(?:(?!--)\S+ ?)+|\bhf_[A-Za-z0-9]{20,}")
_NUMBER = r"(-?\d+(?:\.\d+)?)"


def read_failure(
    log: str,
    exit_status: int | None,
    killed_by: int | None,
    oom_killed: bool = False,
) -> Failure:
    """Return why the process ended, and which change of the memory share could help.

    `killed_by` is a signal's number. `oom_killed` is whether the kernel reported an OOM kill.
    """
    lines, served = _read_lines(log)
    # Once it has served, the other texts come from requests that it turned down.
    for rule in (_RAN_OUT,) if served else _START_RULES:
        at = next((n for n, line in enumerate(lines) if re.search(rule.pattern, line)), None)
        if at is not None:
            return _build_failure(rule, lines, at)
    cause = _find_cause(lines, served)
    if cause is not None and not (served or oom_killed):
        if _NO_PACKAGE.match(lines[cause]):
            return _build_failure(_LACKING, lines, cause)
        if _is_rejection(lines[cause], log):
            return _build_failure(_REJECTED, lines, cause)
    killed = killed_by == signal.SIGKILL or exit_status == 128 + signal.SIGKILL
    explained = cause is not None and (not served or any(map(_FATAL.search, lines)))
    if cause is not None and _was_engine_killed(lines, cause):
        killed, explained = True, False
    # A server that is slow to stop is killed as well.
    if oom_killed or (killed and not explained and "shutdown triggered" not in log):
        how = "The kernel killed vLLM" if oom_killed else "vLLM was killed with no error, probably"
        return Failure(
            Finding(Reason.OUT_OF_MEMORY, f"{how} for lack of memory.", _LOWER_HINT), "lower"
        )
    quoted = None if cause is None else _quote(lines, cause)
    message = f"vLLM {_describe_end(exit_status, killed_by)}" + (f": {quoted}" if quoted else ".")
    hint = "Read the service's log; another method, draft or vLLM version may not have this fault."
    return Failure(Finding(Reason.CRASHED, message, hint), "back", quoted)


def _build_failure(rule: _Rule, lines: list[str], at: int) -> Failure:
    quoted = _quote(lines, at)
    finding = Finding(rule.reason, f"{rule.summary}: {quoted}", rule.hint)
    return Failure(finding, rule.remedy, quoted, _fit_share(lines[at]), _read_shortfall(lines[at]))


def _was_engine_killed(lines: list[str], cause: int) -> bool:
    """Return whether the engine's process vanished during the start, with no word of its own.

    vLLM often reports that before it has the exit code, which would have shown the SIGKILL.
    """
    has_report = any(_FATAL.search(line) or _NATIVE_CRASH.search(line) for line in lines)
    return "Failed core proc(s): {}" in lines[cause] and not has_report


def _is_rejection(cause: str, log: str) -> bool:
    """Return whether the error that ended the start says that vLLM cannot use its arguments.

    Earlier errors do not count, since healthy starts report missing packages too.
    """
    if _UNSUPPORTED.search(cause):
        return True
    last_traceback = log.rpartition("Traceback (most recent call last)")[2]
    return bool(_VALIDATING.search(last_traceback)) and not _OUT_OF_REACH.match(cause)


def _read_lines(log: str) -> tuple[list[str], bool]:
    """Return the lines that could name a cause, less prefixes, and whether vLLM ever served."""
    lines: list[str] = []
    served = after_frame = False
    for raw in log.splitlines():
        raw = _COLOUR.sub("", raw[:_MAX_RAW_LINE])
        prefix = _PREFIX.match(raw)
        assert prefix is not None
        text = raw[prefix.end() :]
        line = " ".join(text.split())
        if not served and _SERVED.search(line):
            lines, served = [], True
        is_frame = line.startswith('File "')
        is_source = text.startswith("    ") or (after_frame and not _EXCEPTION.match(line))
        after_frame = is_frame
        is_routine = prefix["level"] in ("DEBUG", "INFO", "WARNING") or line.startswith(
            ("INFO:", "Error retrieving")
        )
        if line and not (is_frame or is_source or is_routine or _CLEAN_UP.search(line)):
            lines.append(line)
    return lines, served


def _find_cause(lines: list[str], served: bool) -> int | None:
    """Return the index of the line that names the cause.

    That is the first exception in the engine's own report, else the last exception that does not
    just pass an earlier one on.
    """
    errors = [n for n, line in enumerate(lines) if _EXCEPTION.match(line)]
    causes = [n for n in errors if not _PASSED_ON.search(lines[n])]
    fatal = next((n for n, line in enumerate(lines) if _FATAL.search(line)), None)
    if fatal is not None:
        return next((n for n in causes if n > fatal), (errors or [fatal])[-1])
    # An orderly shutdown logs EngineDeadError too, so once it has served that explains nothing.
    if found := causes if served else causes or errors:
        return found[-1]
    # A shell or docker says why in a plain line near the end.
    last = range(len(lines))[-3:]
    return None if served else next((n for n in last if _LAUNCHER.search(lines[n])), None)


def _quote(lines: list[str], at: int) -> str:
    """Return a line for the status: short, printable and with secrets masked."""
    line = lines[at]
    if heading := re.search(r"\d+ validation errors? for \w+$", line):
        # pydantic names the key on the next line and the complaint on the one after.
        detail = lines[at + 1 : at + 3]
        detail = detail[:1] if detail and " " in detail[0] else detail
        line = ": ".join([heading[0], *detail])
    line = _SECRET.sub(lambda match: f"{match[1] or ''}*** ", line).strip()
    line = "".join(letter for letter in line if letter.isprintable())
    if len(line) <= MAX_LINE:
        return line
    # The end is kept too: after a long list of choices comes the value that was refused.
    tail = MAX_LINE // 4
    return f"{line[: MAX_LINE - tail - 3]} … {line[-tail:]}"


def _read_shortfall(line: str) -> float | None:
    """Return how many GiB the KV cache lacked, if the line says."""
    short = re.search(rf"{_NUMBER} GiB KV cache is needed.* memory \({_NUMBER} GiB", line)
    return round(float(short[1]) - float(short[2]), 2) if short else None


def _fit_share(line: str) -> float | None:
    """Return the share that would fit, if the line gives the free and the total memory."""
    memory = re.search(rf"\({_NUMBER}/{_NUMBER} GiB\) on (?:startup|kv cache)", line)
    if memory is None or float(memory[2]) <= 0:
        return None
    free, total = float(memory[1]), float(memory[2])
    if kv := re.search(rf"for kv \({_NUMBER}/{_NUMBER} GiB", line):
        cache, asked = float(kv[1]), float(kv[2])
        if cache <= 0:
            return _round_up((asked - cache) / total)
        return _round_down((asked - cache + free) / total)
    if budget := re.search(rf"engine's budget.*\({_NUMBER}, {_NUMBER} GiB", line):
        return _round_down(float(budget[1]) - (float(budget[2]) - free) / total)
    return _round_down(free / total) if "on startup" in line else None


def _round_down(share: float) -> float | None:
    fitting = math.floor(round((share - _SHARE_MARGIN) * 100, 1)) / 100
    return fitting if 0 < fitting <= 1 else None


def _round_up(share: float) -> float | None:
    fitting = math.ceil(round((share + _SHARE_MARGIN) * 100, 1)) / 100
    return fitting if 0 < fitting <= 1 else None


def _describe_end(exit_status: int | None, killed_by: int | None) -> str:
    if killed_by:
        names = {member.value: member.name for member in signal.Signals}
        return f"was ended by {names.get(killed_by, f'signal {killed_by}')}"
    return "ended" if exit_status is None else f"exited with status {exit_status}"
