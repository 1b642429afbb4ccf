"""`python -m jetspec.demo.simulator serve MODEL [vLLM's flags]`: start, serve and stop."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from jetspec.demo.simulator import logs
from jetspec.demo.simulator.api import Server
from jetspec.demo.simulator.engine import Decoder
from jetspec.demo.simulator.flags import UsageError, parse_flags
from jetspec.demo.simulator.launch import InvalidSpeculation, Startup, find_start_fault, plan_launch
from jetspec.demo.simulator.profile import ProfileError, ProfileFile

_POLL_SECONDS = 0.05


def main(argv: Sequence[str]) -> int:
    path = os.environ.get("JETSPEC_SIM_PROFILE")
    try:
        profiles = ProfileFile(path)
    except ProfileError as error:
        print(f"The profile {path} cannot be used: {error}.", file=sys.stderr)
        return 2
    profile = profiles.current
    number = _record_start(profile.starts_file, argv)
    try:
        flags = parse_flags(argv, os.environ, profile.release)
        logs.log_banner(flags.model, profile)
        launch = plan_launch(flags, profile, number)
    except UsageError as error:
        logs.log_usage_error(str(error))
        return 2
    except InvalidSpeculation as error:
        logs.log_invalid_speculation(str(error), error.config)
        return 1
    _handle_signals(launch, profiles)
    time.sleep(profile.start_seconds)
    if fault := find_start_fault(launch, profile):
        if fault.kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        logs.log_start_fault(fault.kind, launch, profile)
        return 2 if fault.kind in ("unknown_flag", "bad_value") else fault.exit_code
    while launch.find_faults(profiles.current, "never_ready"):
        time.sleep(_POLL_SECONDS)
        profiles.refresh()
    return _serve(Decoder(launch, profiles))


def _record_start(path: str | None, argv: Sequence[str]) -> int:
    if path is None:
        return 1
    with Path(path).open("a+") as starts:
        starts.write(json.dumps(list(argv)) + "\n")
        starts.seek(0)
        return len(starts.readlines())


def _handle_signals(launch: Startup, profiles: ProfileFile) -> None:
    def stop(number: int, _frame: object) -> None:
        profiles.refresh()
        if number == signal.SIGTERM and launch.find_faults(profiles.current, "ignore_sigterm"):
            return
        time.sleep(profiles.current.stop_seconds)
        try:
            logs.log("[shutdown] API server: shutdown triggered")
        finally:
            os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)


def _serve(engine: Decoder) -> int:
    try:
        server = Server(engine)
    except (OSError, OverflowError) as error:
        logs.log_error(f"OSError: {error}")
        return 1
    threading.Thread(target=server.serve_forever, daemon=True).start()
    logs.log_ready(engine.launch, engine.profiles.current)
    while True:
        time.sleep(_POLL_SECONDS)
        engine.profiles.refresh()
        engine.crash_if_due("crash")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
