"""The rules and the drafts, applied to one situation."""

from jetspec.core.drafts.options import Option, list_options, models_to_check
from jetspec.core.facts import ModelReport
from jetspec.core.rules import guards
from jetspec.core.run.situation import Situation
from jetspec.core.state.effects import CheckModels
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


def find_options(situation: Situation) -> list[Option] | CheckModels:
    identity, deployment = situation.identity, situation.deployment
    target = identity.model if identity else deployment.model or ""
    in_use = (situation.incumbent, situation.own)
    served = situation.reports.get(target) or ModelReport(target, "unknown")
    models = models_to_check(situation.config, served, situation.catalogue, in_use)
    if any(model not in situation.reports for model in models):
        return CheckModels(models)
    return list_options(
        situation.config,
        situation.device,
        target,
        identity.max_model_len if identity else deployment.max_model_len,
        identity.version if identity else None,
        situation.catalogue,
        situation.reports,
        in_use,
        deployment.async_scheduling,
        deployment.tools,
    )


def check_service(situation: Situation) -> list[guards.Check]:
    version = situation.identity.version if situation.identity else None
    checks = guards.check_service(
        situation.config,
        situation.device,
        situation.deployment,
        situation.server,
        situation.clashing_field,
        version,
    )
    return checks + [
        guards.Check("restarts", "warn", w, w.message) for w in situation.unit_warnings
    ]


def check_baseline(situation: Situation) -> list[guards.Check]:
    """The rules that look at the service as it runs without speculation."""
    config, device, running = situation.config, situation.device, situation.running
    baseline = situation.evidence.find_baseline(Tuning())
    checks = []
    if running and running.speculative is None:
        checks.append(guards.check_headroom(config, device.memory_available_gib))
    elif baseline:
        available, shares = baseline.available_gib, situation.shares
        then, now = baseline.tuning.share or shares.default, shares.plain.share
        if available is not None and then and now:
            # It was seen at the baseline's share, and the file may ask for another by now.
            available += (then - now) * (device.memory_total_gib or 0)
        checks.append(guards.check_headroom(config, available))
    if baseline and baseline.measurement:
        checks.append(guards.check_bottleneck(config, baseline.measurement))
    return checks


def find_refusal(checks: list[guards.Check]) -> Finding | None:
    return next((check.finding for check in checks if check.result == "refuse"), None)


def rule_out_ngram(situation: Situation) -> Finding | None:
    baseline, needed = (
        situation.evidence.find_baseline(Tuning()),
        situation.config.verify.needed_gain,
    )
    ceiling = baseline.measurement.ngram_ceiling if baseline and baseline.measurement else None
    if ceiling is None or ceiling >= needed:
        return None
    return Finding(
        Reason.NO_DRAFT,
        f"No draft is usable for this model, and ngram could gain at most {ceiling:.0%} on "
        f"these answers, short of {needed:.0%}.",
        "Name a draft in speculation.model, or your real prompts in workload.prompts; "
        "`jetspec plan` shows why each draft was passed over.",
    )
