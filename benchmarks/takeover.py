"""Interrupt `jetspec init --now` at each step, by SIGINT, SIGKILL and a power cut.

    python -m benchmarks.takeover [WORD...]

As root. It uses a real systemd and a real Docker, with a simulated vLLM. Words such as `cut`,
`rm` or `stopping` choose the cases that have them all. It stops at the first case that fails.
"""

import sys
import time
from collections import Counter

from tests.harness.agent import install_simulator, install_source
from tests.harness.box import Box
from tests.harness.engine import ensure_engine_image
from tests.systemd.docked import Docked
from tests.systemd.takeover import CASES, run_case


def main():
    chosen = [case for case in CASES if {*sys.argv[1:]} <= {word.strip("-") for word in case}]
    results, began = Counter(), time.monotonic()
    with Box(ensure_engine_image()) as box:
        install_source(box)
        install_simulator(box)
        scene = Docked(box.boot())
        for kind, moment, way in chosen:
            ran = run_case(scene, kind, moment, way)
            results[way, ran] += 1
            print(
                f"{time.monotonic() - began:5.0f} s  {kind:17}{moment:10}{way:9}{ran}", flush=True
            )
    print(f"In all {len(chosen)} cases the old server came back, with its files and its volume.")
    print("What ran just after the interruption:", dict(results))


if __name__ == "__main__":
    main()
