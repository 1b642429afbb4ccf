"""What is in the package, judged by the tools that will read it."""

import json
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from jetspec.cli.schema import build_config_schema
from tests.harness.tiers import REPO, TierUnavailable, build_once, skip_if_unavailable
from tests.package.device import SPECULATE

pytestmark = pytest.mark.package

ARM_LIBC = Path("/usr/aarch64-linux-gnu")


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def unpacked(build_deb, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm64")
    run("dpkg-deb", "--extract", build_deb("arm64"), folder)
    return folder


def test_lintian_is_clean(build_deb, program):
    lintian = program("lintian", "lintian")
    run(lintian, "--allow-root", "--fail-on=error,warning", build_deb("arm64"))


def test_each_pinned_library_has_its_licence(unpacked):
    notice = (unpacked / "usr/share/doc/jetspec/copyright").read_text()
    entries = re.findall(r"^(\S+) (\S+): .+\n  /(\S+)$", notice, re.MULTILINE)
    pins = re.findall(r"^(\S+)==(\S+)", (REPO / "requirements/runtime.txt").read_text(), re.M)
    assert {(name.lower().replace("_", "-"), version) for name, version, _ in entries} == set(pins)
    assert all((unpacked / path).stat().st_size > 100 for _, _, path in entries)


def test_the_man_pages_name_every_key_and_render_cleanly(unpacked, program):
    def render(page):
        path = unpacked / "usr/share/man" / page
        done = run(program("man", "man-db"), "--warnings", "--local-file", path)
        assert done.stderr == ""
        return done.stdout

    schema = build_config_schema()
    keys = [key for table in (schema, *schema["$defs"].values()) for key in table["properties"]]
    page = render("man5/jetspec.toml.5.gz")
    assert [key for key in keys if not re.search(rf"^ +\[?{key}\b", page, re.MULTILINE)] == []
    assert re.search(r"jetspec wait\n.*?--timeout", render("man1/jetspec.1.gz"), re.DOTALL)


@pytest.mark.parametrize(
    ("words", "offered"),
    [("sch", "schema"), ("schema st", "status"), ("wait --ti", "--timeout")],
)
def test_bash_completes(unpacked, words, offered):
    script = f"""
        source {unpacked}/usr/share/bash-completion/completions/jetspec
        COMP_WORDS=(jetspec {words}); COMP_CWORD={len(words.split())}
        $(complete -p jetspec | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${{COMPREPLY[@]}}"
    """
    assert run("bash", "-c", script).stdout.split() == [offered]


def test_zsh_loads_its_completion(unpacked, program):
    folder = unpacked / "usr/share/zsh/vendor-completions"
    zsh = program("zsh", "zsh")
    run(zsh, "-n", folder / "_jetspec")
    script = f"fpath=({folder} $fpath); autoload compinit; compinit -uD; echo $_comps[jetspec]"
    assert run(zsh, "-fc", script).stdout == "_jetspec\n"


@pytest.mark.parametrize("name", ["config", "status"])
def test_the_schemas_are_schemas(unpacked, name):
    schema = json.loads((unpacked / f"usr/share/jetspec/{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    assert not Draft202012Validator(schema).is_valid({"paused": [], "health": "fine"})


@pytest.fixture
def emulate(unpacked, program, tmp_path):
    """Runs code on an arm64 Python, with the package's libraries as the launcher gives them."""
    qemu = program("qemu-aarch64-static", "qemu-user-static")

    with skip_if_unavailable():
        if not ARM_LIBC.is_dir():
            raise TierUnavailable(f"{ARM_LIBC} is missing; install libc6-arm64-cross")

    def install_python(version, folder):
        create = [program("micromamba", "micromamba"), "create", "--quiet", "--yes", "--no-pyc"]
        where = ["--platform=linux-aarch64", "--channel=conda-forge", f"--prefix={folder}/env"]
        run(*create, *where, f"python={version}")

    def run_code(version, code, *argv):
        folder = build_once("arm64-python", version, partial(install_python, version))
        script = f"""import os, sys
assert (os.uname().machine, "%d.%d" % sys.version_info[:2]) == ("aarch64", "{version}")
sys.path.insert(0, "{unpacked}/usr/lib/jetspec")
{code}"""
        command = [qemu, "-L", ARM_LIBC, folder / "env/bin/python3", "-IS", "-c", script, *argv]
        return run(*command, env=os.environ | {"JETSPEC_SYSROOT": str(tmp_path)}).stdout

    return run_code


def test_the_arm64_package_runs_on_jetpack_6s_python(emulate, tmp_path):
    (config := tmp_path / "jetspec.toml").write_text(SPECULATE)
    code = "import jetspec.cli.main, jetspec.cli.run; sys.exit(jetspec.cli.main.main())"
    assert str(config) in emulate("3.10", code, "validate", "--config", config)


def test_its_compiled_libraries_load_on_jetpack_7s_python(emulate):
    """The rest is the same source for every Python, and is slow to compile under emulation."""
    code = """import pydantic_core, watchfiles._rust_notify, yaml
print(pydantic_core.SchemaValidator({"type": "int"}).validate_python(yaml.safe_load("'7'")) + 1)"""
    assert emulate("3.12", code) == "8\n"
