"""Remember the drafts that jetspec downloaded, so that the status can name the unused ones."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass

from jetspec.command.launch import Launch, find_model_cache
from jetspec.core.state.effects import Fetch
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.host.locations import Locations
from jetspec.host.models.caches import find_repo_folder
from jetspec.host.store import Corrupt, Store, TooNew
from jetspec.reasons import Finding, Reason


@dataclass(frozen=True)
class _Downloaded:
    size_bytes: int
    folder: str | None
    """On the host; None in a named volume, where the agent cannot see whether it is still there."""

    run: int


class Downloads:
    def __init__(self, locations: Locations) -> None:
        self._store = Store(locations.state_dir / "downloads.json", dict[str, _Downloaded])
        self._drafts: dict[str, _Downloaded] = {}
        with suppress(Corrupt, TooNew, OSError):
            self._drafts = self._store.load() or {}

    def note(self, state: State, obs: Observation, launch: Launch) -> None:
        """Record the download that has just ended, if one has."""
        done = obs.done
        if done and isinstance(done.work, Fetch) and not done.problem:
            report = done.work.report
            folder = find_repo_folder(launch, find_model_cache(launch), report.model)
            draft = _Downloaded(report.size_bytes or 0, str(folder) if folder else None, state.runs)
            self._drafts[report.model] = draft
            with suppress(OSError):
                self._store.save(self._drafts)

    def warn_of_unused(self, state: State, obs: Observation) -> list[Finding]:
        """Once a run is over, name those that are still on disk and that no command needs."""
        if not (state.run and state.run.outcome):
            return []
        kept = (state.kept.tuning, *state.kept.fallbacks) if state.kept else ()
        used = {tuning.model for tuning in (obs.deployment.own, *kept)}
        unused = {
            model: draft
            for model, draft in self._drafts.items()
            if model not in used
            if (os.path.lexists(draft.folder) if draft.folder else draft.run == state.runs)
        }
        if not unused:
            return []
        names = ", ".join(f"{model} ({d.size_bytes / 1e9:.1f} GB)" for model, d in unused.items())
        folders = [draft.folder for draft in unused.values() if draft.folder]
        how = f"run `sudo rm -r {shlex.join(folders)}`"
        if len(folders) < len(unused):
            how = "remove their models--* folders from the service's model cache"
        hint = f"If nothing else uses them, {how}. That restarts nothing."
        return [Finding(Reason.UNUSED_DRAFT, f"Downloaded and not kept: {names}.", hint)]
