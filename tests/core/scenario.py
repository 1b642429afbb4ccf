"""What the scenario tests share: files, and ways to say what happened in the operator's terms."""

from dataclasses import replace

from jetspec.core.warnings import list_warnings

HEAD = "example/head"
EAGLE = {"enabled": True, "method": "eagle3", "model": HEAD}
NGRAM = {"enabled": True, "method": "ngram"}
OWN = (None, None, 0.8)


def list_restarts(driver):
    return [(t.method, t.depth, t.share) for t in driver.world.starts[1:]]


def settle(driver):
    return driver.settle().finding.reason


def run_to_trial(driver, starts=1):
    driver.run_until(
        lambda: len(driver.world.starts) > starts and driver.summary.phase == "measuring"
    )


def find_warning(driver, reason):
    warnings = list_warnings(driver.state, replace(driver.observe(), **driver.seen))
    return next((warning for warning in warnings if warning.reason is reason), None)


def let_pass(driver, seconds):
    driver.world.advance(seconds)
    for _ in range(30):
        driver.turn()
