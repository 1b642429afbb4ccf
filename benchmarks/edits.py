"""The restarts that ordinary edits cost after a first search: `python -m benchmarks.edits`.

The real core runs in virtual time on the search benchmark's simulated devices, with one edit
every other day. The operator's own restarts are not counted. It exits 1 if an edit costs more
than one restart on a device whose speculation was kept and still passes.
"""

import argparse
import sys
from dataclasses import replace
from statistics import mean

from benchmarks.devices import make_device
from benchmarks.search import MODEL, make_driver
from jetspec.reasons import Reason

ON = {"speculation": {"enabled": True}}
OTHER_MODEL = "another/unrelated"


def edit_file(**tables):
    return lambda driver: driver.edit(**{**ON, **tables})


def edit_environment(variables):
    """The drop-in stays in force, since no reload reads an environment file."""

    def edit(driver):
        driver.world.environment = variables
        driver.world.start()

    return edit


def edit_unit(**changes):
    """The drop-in is set aside, so the operator's restart runs the unit's own command."""

    def edit(driver):
        vars(driver.world).update(changes)
        driver.world.edit_unit(restart=True)

    return edit


def upgrade_in_place(driver):
    driver.world.upgrade("0.32.2")


EDITS = {
    "a comment in the TOML file": edit_file(),
    "a variable added to the environment file": edit_environment("OMP_NUM_THREADS=4"),
    "that variable removed": edit_environment(""),
    "concurrency from 1 to 2": edit_file(workload={"concurrency": 2}),
    "longer answers": edit_file(workload={"output_tokens": 256}),
    "the workload as before": edit_file(),
    "a new image tag": edit_unit(version="0.32.1"),
    "a new vLLM under the same tag": upgrade_in_place,
    "another model, with no draft": edit_unit(model=OTHER_MODEL),
    "the first model again": edit_unit(model=MODEL),
    "speculation off": edit_file(speculation={"enabled": False}),
    "and on again": edit_file(),
    "a higher memory share": edit_file(memory={"gpu_memory_utilization": 0.9}),
    "the share as before": edit_file(),
    "a longer timeout": edit_file(service={"trial_timeout": "2h"}),
}


def count_restarts(seed: int) -> dict[str, int] | None:
    """Return the restarts of the first search and of each edit; None if nothing was kept."""
    driver = make_driver(make_device(seed, 2 + seed % 2), "auto")
    world, device = driver.world, driver.world.device
    if driver.settle().finding.reason is not Reason.PASSED:
        return None
    restarts = {"the first search": driver.state.restarts_total}
    for name, edit in EDITS.items():
        before = driver.state.restarts_total
        world.advance(2 * 86400)
        driver.oracle.note_disturbance()
        edit(driver)
        # The other model's answers do not repeat their prompts, so ngram is not tried on it.
        world.device = replace(device, ngram_ceiling=0.0) if world.model == OTHER_MODEL else device
        driver.settle()
        restarts[name] = driver.state.restarts_total - before
    return restarts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=100)
    seeds = range(1000, 1000 + parser.parse_args().devices)
    results = [*filter(None, map(count_restarts, seeds))]
    print(f"{len(results)} simulated devices kept speculation.\n")
    print(f"{'edit':44}{'mean':>6}{'most':>6}{'over 1':>8}")
    for name in results[0]:
        counts = [each[name] for each in results]
        print(f"{name:44}{mean(counts):6.2f}{max(counts):6}{sum(n > 1 for n in counts):8}")
    return int(any(each[name] > 1 for each in results for name in EDITS))


if __name__ == "__main__":
    sys.exit(main())
