"""Builds jetspec_VERSION_ARCH.deb. Any machine with dpkg-deb can build for either architecture."""

import argparse
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from email.utils import formatdate
from pathlib import Path
from string import Template

from libraries import GLIBC_MINOR, MACHINES, fetch_libraries, list_licences
from manual import TEMPLATES, render_command_page, render_completion, render_config_page

from jetspec import __version__
from jetspec.cli.schema import build_config_schema, build_status_schema

HERE = Path(__file__).resolve().parent
REPO = HERE.parents[1]
LIBRARY = "usr/lib/jetspec"
COPIED = {
    "usr/bin/jetspec": "packaging/jetspec",
    "usr/share/jetspec/jetspec.toml": "etc/jetspec.toml",
    "lib/systemd/system/jetspec.service": "systemd/jetspec.service",
    "lib/systemd/system/jetspec@.service": "systemd/jetspec@.service",
    "lib/systemd/system-generators/jetspec-generator": "systemd/jetspec-generator",
    "usr/lib/systemd/user/jetspec.service": "systemd/user/jetspec.service",
    "usr/lib/systemd/user/jetspec@.service": "systemd/user/jetspec@.service",
    "usr/lib/systemd/user-generators/jetspec-generator": "systemd/jetspec-generator",
    "usr/share/jetspec/alerts.yml": "packaging/monitoring/alerts.yml",
    "usr/share/jetspec/telegraf.conf": "packaging/monitoring/telegraf.conf",
    "usr/share/lintian/overrides/jetspec": "packaging/deb/lintian-overrides",
    "usr/share/python3/runtime.d/jetspec.rtupdate": "packaging/deb/scripts/rtupdate",
    "usr/share/doc/jetspec/README.md": "README.md",
    **{f"usr/share/doc/jetspec/docs/{p.name}": f"docs/{p.name}" for p in REPO.glob("docs/*.*")},
}
MAINTAINER_SCRIPTS = ("preinst", "postinst", "prerm", "postrm")


def build_package(arch: str, version: str, output: Path, cache: Path) -> Path:
    libraries = fetch_libraries(REPO / "requirements/runtime.txt", arch, cache)
    stamp = _find_timestamp()
    values = {
        "arch": arch,
        "version": version,
        "glibc": f"2.{GLIBC_MINOR}",
        "maintainer": os.environ.get("MAINTAINER", "jetspec <package@jetspec.invalid>"),
        "date": formatdate(stamp).replace("-0000", "+0000"),
        "licences": list_licences(libraries, f"/{LIBRARY}"),
    }
    package = output / f"jetspec_{version}_{arch}.deb"
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        _copy_code(libraries, tree / LIBRARY)
        _add_source(tree)
        _add_generated(tree, values, time.strftime("%Y-%m-%d", time.gmtime(stamp)))
        _add_control(tree, values)
        _set_modes(tree)
        subprocess.run(
            ["dpkg-deb", "--root-owner-group", "-Zxz", "--build", tree, package],
            env=os.environ | {"SOURCE_DATE_EPOCH": str(stamp)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
    return package


def _find_timestamp() -> int:
    """The last commit's time, so that one commit always gives the same bytes."""
    if stamp := os.environ.get("SOURCE_DATE_EPOCH"):
        return int(stamp)
    if not (REPO / ".git").exists():
        return int(time.time())
    return int(subprocess.check_output(["git", "log", "-1", "--format=%ct"], cwd=REPO))


def _copy_code(source: Path, target: Path) -> None:
    # Bytecode is made on the device, for its own Python.
    skipped = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(source, target, ignore=skipped, copy_function=shutil.copyfile)


def _add_source(tree: Path) -> None:
    _copy_code(REPO / "agent/jetspec", tree / LIBRARY / "jetspec")
    for target, source in COPIED.items():
        _write(tree / target, (REPO / source).read_text())


def _add_generated(tree: Path, values: dict[str, str], day: str) -> None:
    files = {
        "man/man1/jetspec.1.gz": render_command_page(values["version"], day),
        "man/man5/jetspec.toml.5.gz": render_config_page(values["version"], day),
        "bash-completion/completions/jetspec": render_completion("bash"),
        "zsh/vendor-completions/_jetspec": render_completion("zsh"),
        "jetspec/config.schema.json": json.dumps(build_config_schema(), indent=2) + "\n",
        "jetspec/status.schema.json": json.dumps(build_status_schema(), indent=2) + "\n",
        "doc/jetspec/copyright": _fill("copyright", values),
        "doc/jetspec/changelog.gz": _fill("changelog", values),
    }
    for name, text in files.items():
        _write(tree / "usr/share" / name, text)


def _add_control(tree: Path, values: dict[str, str]) -> None:
    files = sorted(path for path in tree.rglob("*") if path.is_file())
    size = sum(-(-path.stat().st_size // 1024) for path in files)
    sums = [
        f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(tree)}\n"
        for path in files
    ]
    _write(tree / "DEBIAN/control", _fill("control", values | {"size": str(size)}))
    _write(tree / "DEBIAN/md5sums", "".join(sums))
    for name in MAINTAINER_SCRIPTS:
        _write(tree / "DEBIAN" / name, (HERE / "scripts" / name).read_text())


def _set_modes(tree: Path) -> None:
    for path in (tree, *tree.rglob("*")):
        is_program = (
            path.is_file()
            and not path.is_relative_to(tree / LIBRARY)
            and path.read_bytes().startswith(b"#!")
        )
        path.chmod(0o755 if path.is_dir() or is_program else 0o644)


def _fill(template: str, values: dict[str, str]) -> str:
    return Template((TEMPLATES / template).read_text()).substitute(values)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode()
    path.write_bytes(gzip.compress(data, 9, mtime=0) if path.suffix == ".gz" else data)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="+", choices=list(MACHINES))
    parser.add_argument("--version", default=__version__, help="the package's version")
    parser.add_argument("--output", type=Path, default=REPO / "dist")
    parser.add_argument("--cache", type=Path, default=REPO / "build", help="for the libraries")
    args = parser.parse_args()
    if shutil.which("dpkg-deb") is None:
        parser.error("dpkg-deb is not on PATH; install dpkg")
    for arch in args.arch:
        print(build_package(arch, args.version, args.output, args.cache))
    return 0


if __name__ == "__main__":
    sys.exit(main())
