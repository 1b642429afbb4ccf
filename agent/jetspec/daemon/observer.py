"""Gathering one observation. `jetspec plan` looks through the same eyes."""

import os
import time
from pathlib import Path

from jetspec.core.desired import Desired
from jetspec.core.observation import Observation
from jetspec.core.tuning import digest
from jetspec.daemon.wishes import Wish
from jetspec.desired.catalogue import read_catalogue
from jetspec.host.board import read_device
from jetspec.host.locations import Locations
from jetspec.host.requests import Requests
from jetspec.host.service import Sighting
from jetspec.server.client import Endpoint

NO_WISH = Wish(Desired())


class Observer:
    def __init__(self, locations: Locations) -> None:
        self._sysroot = locations.sysroot
        self._requests = Requests(locations)
        self._catalogue = read_catalogue()
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._agent = os.urandom(8).hex()

    def observe(
        self, sighting: Sighting, wish: Wish | None, api_key: str | None
    ) -> tuple[Observation, Endpoint]:
        now, now_unix, local = time.monotonic(), time.time(), time.localtime()
        desired = (wish or NO_WISH).desired
        launch = sighting.launch
        url = desired.service.url if sighting.view.name == desired.service.unit else None
        endpoint = Endpoint(url or launch.url, api_key or launch.api_key)
        observation = Observation(
            now=now,
            now_unix=now_unix,
            minute_of_day=local.tm_hour * 60 + local.tm_min + local.tm_sec / 60,
            boot=self._boot,
            agent=self._agent,
            desired=desired,
            unit=sighting.view,
            catalogue=self._catalogue,
            has_desired=wish is not None,
            prompts_digest=wish.prompts_digest if wish else "",
            endpoint_digest=digest(endpoint.url, endpoint.api_key),
            device=read_device(self._sysroot),
            deployment=launch.deployment,
            unmanageable=sighting.unmanageable,
            retry=self._requests.read_retry(),
            abort=self._requests.read_abort(),
            release=self._requests.read_release(),
        )
        return observation, endpoint
