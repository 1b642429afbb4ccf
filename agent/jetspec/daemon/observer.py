"""Gather one observation, for the daemon and for `jetspec plan`."""

import os
import time
from pathlib import Path

from jetspec.config.model import Config
from jetspec.core.state.observation import Observation
from jetspec.daemon.config_reader import LoadedConfig
from jetspec.host.board import read_device
from jetspec.host.locations import Locations
from jetspec.host.models.catalogue import read_catalogue
from jetspec.host.requests import Requests
from jetspec.host.service import UnitReading
from jetspec.server.client import Endpoint
from jetspec.tuning import digest

DEFAULTS = LoadedConfig(Config())


class Observer:
    def __init__(self, locations: Locations) -> None:
        self._sysroot = locations.sysroot
        self._requests = Requests(locations)
        self._catalogue_dir = locations.catalogue_dir
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._agent = os.urandom(8).hex()

    def observe(
        self, reading: UnitReading, loaded: LoadedConfig | None, api_key: str | None
    ) -> tuple[Observation, Endpoint]:
        now, now_unix, local = time.monotonic(), time.time(), time.localtime()
        config = (loaded or DEFAULTS).config
        launch = reading.launch
        url = config.service.url if reading.view.name == config.service.unit else None
        endpoint = Endpoint(url or launch.url, api_key or launch.api_key)
        observation = Observation(
            now=now,
            now_unix=now_unix,
            minute_of_day=local.tm_hour * 60 + local.tm_min + local.tm_sec / 60,
            boot=self._boot,
            agent=self._agent,
            config=config,
            unit=reading.view,
            catalogue=read_catalogue(self._catalogue_dir),
            has_config=loaded is not None,
            prompts_digest=loaded.prompts_digest if loaded else "",
            fields_digest=loaded.fields_digest if loaded else "",
            clashing_field=loaded.clashing_field if loaded else None,
            endpoint_digest=digest(endpoint.url, endpoint.api_key),
            device=read_device(self._sysroot),
            deployment=launch.deployment,
            unmanageable=reading.unmanageable,
            unit_warnings=reading.warnings,
            retry=self._requests.read_retry(),
            abort=self._requests.read_abort(),
            release=self._requests.read_release(),
        )
        return observation, endpoint
