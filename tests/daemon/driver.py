"""The daemon as `jetspec run` starts it, with a child process in place of the unit.

Usage: driver.py FOLDER COMMAND ...
"""

import os
import sys
from pathlib import Path

from jetspec.daemon.logs import configure_logs, read_settings
from jetspec.daemon.process import Daemon
from jetspec.demo.child import ChildService
from jetspec.host.locations import find_locations

folder, settings = Path(sys.argv[1]), read_settings()
configure_logs(settings.log_level, settings.journal_stream)
service = ChildService(sys.argv[2:], dict(os.environ), folder)
with (folder / "statuses.jsonl").open("a", buffering=1) as statuses:
    daemon = Daemon(find_locations(), service, settings.watchdog_usec / 1e6)
    daemon.run(lambda status: statuses.write(status.model_dump_json() + "\n"))
