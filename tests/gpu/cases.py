"""What each case does. `checks` says what must come of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import tomli_w

LIVE = {"watch_interval": 0.5, "regression_after": 3}
PATIENCE_TOKENS = 3000
"""A regression must be seen in the time that the plain server takes for these."""


@dataclass(frozen=True)
class Case:
    play: Callable
    server: dict = field(default_factory=dict)
    """Options of its `Rig`."""


def ask_for(rig, method, depth, traffic=None, **tables):
    """Return a jetspec.toml, and have the plain client time the same prompts as jetspec."""
    workload = {"output_tokens": traffic.answer_tokens if traffic else 32}
    if traffic:
        path = rig.folder / "prompts.jsonl"
        records = ({"messages": traffic.write_messages(each)} for each in traffic.questions)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        workload["prompts"] = str(path)
    rig.traffic["workload"] = traffic or rig.prompts.load_built_in()
    speculation = {"enabled": True, **describe(rig, method, depth)}
    return {"speculation": speculation, "workload": workload, **tables}


def describe(rig, method, depth):
    model = {"eagle3": "head", "draft_model": "draft"}.get(method)
    config = {"method": method, "num_speculative_tokens": depth}
    return config | ({"model": str(rig.stage.models / model)} if model else {})


def play_head(rig):
    """A head is kept. Then clients send longer prompts than it was tried on."""
    rig.traffic["live"] = live = rig.prompts.write_fresh(words=400)

    def serve_clients():
        rig.time_traffic("live")
        rig.await_status(
            "live", lambda s: s["live"] and s["live"]["requests"] > len(live.questions), seconds=5
        )

    rig.run_daemon(ask_for(rig, "eagle3", 3, verify=LIVE), serve_clients)


def play_loser(rig):
    rig.run_daemon(ask_for(rig, "ngram", 4))


def play_search(rig):
    drafts = {
        method: [{"model": describe(rig, method, 1)["model"], "targets": ["target"]}]
        for method in ("eagle3", "draft_model")
    }
    (rig.folder / "catalogue.d").mkdir()
    (rig.folder / "catalogue.d/toy.toml").write_text(tomli_w.dumps(drafts))
    rig.run_daemon(ask_for(rig, "auto", "auto", rig.prompts.write_fresh()))


def play_shared_prompt(rig):
    traffic = rig.prompts.write_fresh(words=20, shared=2300, count=10, answer_tokens=24)
    rig.run_daemon(ask_for(rig, "eagle3", 3, traffic))


def play_long_context(rig):
    traffic = rig.prompts.write_fresh(words=6000, count=8, answer_tokens=64)
    rig.run_daemon(ask_for(rig, "eagle3", 3, traffic))


def play_traffic(rig):
    rig.busy_with = traffic = rig.prompts.write_fresh(words=200)
    verify = {"source": "traffic", "watch_interval": 0.5}
    config = ask_for(rig, "eagle3", 3, verify=verify, service={"drain_timeout": 0.5})
    rig.traffic["workload"] = traffic
    rig.run_daemon(config)


def play_regression(rig):
    """ngram is kept for clients who copy text. Then they stop."""
    config = ask_for(rig, "ngram", 5, rig.prompts.write_copying(), verify=LIVE)
    rig.traffic["fresh"] = fresh = rig.prompts.write_fresh(count=6)

    def change_clients():
        rig.time_traffic("workload")
        rig.stage.set_copying(rig.folder, False)
        rig.send_until_restart(fresh)
        patience = PATIENCE_TOKENS / rig.record["starts"][0]["timings"]["fresh"]["tok_s"]
        rig.await_status("removal", lambda s: s["phase"] != "settled", patience)
        rig.await_status("end", lambda s: s["phase"] == "settled")

    rig.stage.set_copying(rig.folder, True)
    rig.run_daemon(config, change_clients)


def play_memory(rig):
    """Another program takes most of the GPU's memory as the first server stops."""
    rig.neighbour = rig.stage.take_memory(rig.folder)
    rig.run_daemon(ask_for(rig, "eagle3", 3, rig.prompts.write_fresh()))


def play_sweep(commands, rig):
    rig.traffic["workload"] = rig.prompts.write_fresh()
    start_each(commands, rig)


def play_costs(command, rig):
    """Time first tokens and steps by the length of the prompt, its cached part and the batch."""
    shapes = [(0, 100, 1), (0, 2000, 1), (0, 8000, 1), (2000, 20, 1), (8000, 20, 1), (15000, 20, 1)]
    shapes += [(0, 100, 4), (0, 100, 8), (0, 100, 16), (8000, 20, 8), (8000, 20, 16)]
    for shared, words, batch in shapes:
        traffic = rig.prompts.write_fresh(words, shared, max(3, batch), batch=batch)
        rig.traffic[f"cached {shared}, new {words}, batch {batch}"] = traffic
    start_each([command], rig)


def start_each(commands, rig):
    for command in commands:
        config = describe(rig, *command) if command else None
        if config and config["method"] == "ngram":
            config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        rig.serve(config)


def sweep(*commands):
    return Case(partial(play_sweep, commands))


CASES = {
    # Each begins with another method, and so compiles it for the cases below.
    "sweep-1": sweep(("eagle3", 2), ("eagle3", 4), ("eagle3", 6)),
    "sweep-2": sweep(("draft_model", 2), ("draft_model", 4), ("eagle3", 8)),
    "sweep-3": sweep(("ngram", 4), ("eagle3", 3), ("eagle3", 5)),
    "search": Case(play_search),
    "head": Case(play_head),
    "loser": Case(play_loser),
    "shared-prompt": Case(play_shared_prompt),
    "long-context": Case(play_long_context, {"kv_tokens": 40960}),
    "traffic": Case(play_traffic),
    "regression": Case(play_regression),
    "memory": Case(play_memory),
}

_LONG = {"context": 16384, "kv_tokens": 20480}
_SEARCH = partial(start_each, [None, ("eagle3", 3), ("eagle3", 5), ("eagle3", 3)])
_METHODS = partial(start_each, [("ngram", 3), ("ngram", 5), ("draft_model", 3), ("draft_model", 5)])
SURVEYS = {
    "costs-plain": Case(partial(play_costs, None), _LONG),
    "costs-eagle3-3": Case(partial(play_costs, ("eagle3", 3)), _LONG),
    "costs-eagle3-7": Case(partial(play_costs, ("eagle3", 7)), _LONG),
    "costs-ngram": Case(partial(play_costs, ("ngram", 5)), _LONG),
    "starts-head": Case(_SEARCH, {"own_cache": True, "flags": ""}),
    "starts-head-same-graphs": Case(_SEARCH, {"own_cache": True}),
    "starts-others": Case(_METHODS, {"own_cache": True, "flags": ""}),
}
"""Measurements that assert nothing, and run only when they are named."""
