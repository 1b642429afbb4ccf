"""The benchmark as a child process: a job on stdin; progress, then the result, as JSON lines."""

import json
import os
import sys
import threading
import time

from pydantic import TypeAdapter, ValidationError

from jetspec.bench.job import MeasureJob, MeasureResult, Progress
from jetspec.bench.measure import measure
from jetspec.reasons import Finding, Reason


def follow_parent(parent: int) -> None:
    # Polled, since the kernel's parent-death signal also fires when the parent's *thread* ends.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def emit(key: str, value: object) -> None:
    try:
        print(json.dumps({key: value}), flush=True)
    except BrokenPipeError:
        os._exit(1)


def main() -> int:
    threading.Thread(target=follow_parent, args=(os.getppid(),), daemon=True).start()
    last: Progress | None = None

    def tell(progress: Progress) -> None:
        nonlocal last
        if progress != last:
            emit("progress", vars(progress))
        last = progress

    try:
        job = TypeAdapter(MeasureJob).validate_json(sys.stdin.buffer.read())
    except ValidationError as error:
        # The error's own text would quote the job, with its prompts and its key.
        where = ".".join(map(str, error.errors()[0]["loc"])) or "its JSON"
        message = f"the benchmark's job is not valid, at {where}"
        hint = "Restart jetspec, if it was just upgraded."
        result = MeasureResult(None, Finding(Reason.BENCHMARK_FAILED, message, hint))
    else:
        result = measure(job, tell)
    emit("result", TypeAdapter(MeasureResult).dump_python(result, mode="json"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
