"""The bundled libraries: one folder that serves every supported Python."""

import email
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHONS = ("3.10", "3.11", "3.12", "3.13")
MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
GLIBC_MINOR = 35  # JetPack 6
# Optional accelerators that have a pure-Python twin, and what only an installer needs.
UNWANTED = (
    *("bin", "_yaml", "yaml/*.so", "tomli/*.so", "*__mypyc*.so"),
    *(f"*.dist-info/{name}" for name in ("RECORD", "INSTALLER", "REQUESTED", "WHEEL")),
)


def fetch_libraries(pins: Path, arch: str, cache: Path) -> Path:
    recipe = hashlib.sha256(pins.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]
    folder = cache / f"libraries-{arch}-{recipe}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        merged = Path(scratch, "merged")
        for python in PYTHONS:
            # An extension's file name holds its Python version, so they sit side by side.
            _install(pins, arch, python, Path(scratch, python))
            shutil.copytree(Path(scratch, python), merged, dirs_exist_ok=True)
        for pattern in UNWANTED:
            for path in merged.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        merged.rename(folder)
    return folder


def _install(pins: Path, arch: str, python: str, target: Path) -> None:
    tags = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 16, -1)] + ["manylinux2014"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--require-hashes", f"--requirement={pins}", f"--target={target}"]
    command += [f"--platform={tag}_{MACHINES[arch]}" for tag in tags]
    # sdnotify has no wheel. Anything else built from source would be built for this machine.
    command += [f"--python-version={python}", "--only-binary=:all:", "--no-binary=sdnotify"]
    subprocess.run([*command, "--no-build-isolation"], check=True)


def list_licences(folder: Path, installed_at: str) -> str:
    """Each library, its licence, and where the package has that licence's text."""
    entries = []
    for info in sorted(folder.glob("*.dist-info")):
        metadata = email.message_from_string((info / "METADATA").read_text())
        texts = sorted(p for p in info.rglob("*") if p.is_file() and _is_licence(p.name))
        if not texts:
            raise FileNotFoundError(f"{info.name} has no licence file, so it cannot be bundled")
        classified = [
            line.rpartition(" :: ")[2]
            for line in metadata.get_all("Classifier", [])
            if line.startswith("License ::")
        ]
        name = metadata["License-Expression"] or ", ".join(classified) or metadata["License"]
        lines = [f"{metadata['Name']} {metadata['Version']}: {name.splitlines()[0]}"]
        lines += [f"  {installed_at}/{text.relative_to(folder)}" for text in texts]
        entries.append("\n".join(lines))
    return "\n".join(entries)


def _is_licence(name: str) -> bool:
    return name.upper().startswith(("LICEN", "COPYING", "NOTICE"))
