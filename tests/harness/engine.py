"""A real Docker engine for a box, and images for it that need no registry.

The images hold the box's own Python and a `vllm` that starts the simulator. The simulator itself
comes from the working tree: the `nvidia` runtime mounts it, as NVIDIA's mounts the GPU's driver.
"""

import json
import subprocess
from pathlib import Path

from tests.harness.box import Box
from tests.harness.image import SUITE, add_packages, ensure_image
from tests.harness.tiers import build_once

UPSTREAM = "vllm/vllm-openai:latest"
ORIN = "ghcr.io/nvidia-ai-iot/vllm:latest-jetson-orin"
PACKAGES = {
    "bookworm": "docker.io docker-compose",
    "trixie": "docker.io docker-cli docker-compose podman nftables",
}[SUITE]
FILES = "/var/lib/image.tar"
SHARED = ("/opt/simulator", "/srv/sim")
# As with the real ones, only the upstream image starts vLLM itself.
SETTINGS = {
    UPSTREAM: ['ENTRYPOINT ["vllm", "serve"]'],
    ORIN: ["ENV HUGGINGFACE_HUB_CACHE=/data/models/huggingface"],
}
_STORES = ("/var/lib/docker", "/var/lib/containers")
_COMMON = ["ENV PATH=/usr/local/bin:/usr/bin", "ENV JETSPEC_SIM_PROFILE=/srv/sim/profile.json"]
_MOUNTS = "".join(
    json.dumps({"source": path, "destination": path, "type": "bind", "options": ["rbind"]}) + ","
    for path in SHARED
)
_WRITTEN = {
    "usr/local/bin/nvidia-runtime": f"""#!/bin/sh
for word; do
    [ "$last" != --bundle ] || sed -i 's|"mounts":\\[|&{_MOUNTS}|' "$word/config.json"
    last=$word
done
exec runc "$@"
""",
    "etc/docker/daemon.json": json.dumps(
        {
            "runtimes": {"nvidia": {"path": "/usr/local/bin/nvidia-runtime"}},
            "default-runtime": "nvidia",
            "shutdown-timeout": 2,
        }
    ),
    "etc/cdi/nvidia.json": json.dumps(
        {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": [{"name": "all", "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=all"]}}],
        }
    ),
    # On a host with cgroup v1, a box has no pids controller.
    "etc/containers/containers.conf": "[containers]\npids_limit = 0\ndefault_ulimits = []\n"
    f"volumes = {json.dumps([f'{path}:{path}' for path in SHARED])}\n",
    # Unlike the simulator, vLLM listens on every address unless it is told otherwise.
    "image/usr/local/bin/vllm": """#!/bin/sh
verb=$1
shift
PYTHONPATH=/opt/simulator exec python3 -B -m jetspec.demo.simulator "$verb" --host=0.0.0.0 "$@"
""",
    "image/etc/passwd": "root:x:0:0::/root:/bin/sh\n",
}
_PACK = f"""
    cd /image
    mkdir -p usr/bin usr/lib usr/lib64 root
    mkdir -m 1777 tmp
    ln -s usr/bin usr/lib usr/lib64 .
    python=$(readlink -f /usr/bin/python3)
    library=/usr/lib/${{python##*/}}
    programs="$python /usr/bin/python3 /usr/bin/bash /usr/bin/dash /usr/bin/sh /usr/bin/sleep"
    cp -a --parents $programs "$library" .
    for needed in $(ldd $programs "$library"/lib-dynload/*.so | grep -o '/lib[^ :]* ' | sort -u); do
        cp -L --parents "/usr$needed" .
    done
    tar -cf {FILES} .
    rm -rf /image /usr/bin/ctr /usr/bin/dnet /usr/sbin/ovrouter
"""


def ensure_engine_image() -> Path:
    base = ensure_image()

    def build(folder: Path) -> None:
        root = folder / "root"
        subprocess.run(["cp", "-a", "--reflink=auto", base, root], check=True)
        add_packages(root, PACKAGES)
        for name, text in _WRITTEN.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(0o755 if text.startswith("#!") else 0o644)
        for path in SHARED:
            (root / path.lstrip("/")).mkdir(parents=True)
        subprocess.run(["chroot", root, "sh", "-ec", _PACK], check=True)
        with Box(root) as box:
            box.boot()
            for name, settings in SETTINGS.items():
                import_image(box, name, settings)
            if "podman" in PACKAGES:
                import_image(box, f"docker.io/{UPSTREAM}", SETTINGS[UPSTREAM], engine="podman")
            box.power_off()
            stores = [path for name in _STORES if (path := box.path(name)).exists()]
            subprocess.run(["cp", "-a", *stores, root / "var/lib"], check=True)
        (root / FILES.lstrip("/")).unlink()

    recipe = repr((base, PACKAGES, SETTINGS, _COMMON, _WRITTEN, _PACK))
    return build_once("engine", recipe, build) / "root"


def import_image(box, name, settings, engine="docker"):
    changes = [f"--change={setting}" for setting in (*_COMMON, *settings)]
    box.run(engine, "import", *changes, FILES, name, timeout=900)


if __name__ == "__main__":
    print(ensure_engine_image())
