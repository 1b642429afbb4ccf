"""The generator is shell and the agent is Python: they must agree on what an edit is."""

import os
import subprocess

import pytest

from jetspec.host.systemd.unitfiles import hash_files, read_files
from tests.harness.tiers import REPO

KEPT = "vllm.service.d/zz-jetspec-1-kept.conf"
AWKWARD = {
    "empty": b"",
    "no last newline": b"[Service]\nA=1",
    "crlf": b"[Service]\r\n\r\n# remark\r\nA=1\r\n",
    "bom": b"\xef\xbb\xbf# remark\nA=1\n",
    "not utf-8": b"A=\xff\xfe\n# \xff\n\x85\n\xa0# B\n",
    "nul": b"A=\0\n#\0B\n\0\n",
    "blanks": b" \t\f\v\r\n\x1c\n\xe2\x80\xa8\n\t; remark\n A = # 1 \\\n",
    "large": b"A=" + b"a" * (2 << 20) + b"\n",
}


class Units:
    def __init__(self, folder):
        self.home, self.early = folder / "a b*[c]\\n%s", folder / "run/generator.early"
        self.folder = self.home / "systemd/user"
        self.watched = [str(self.folder / name) for name in ("service", "vllm.service")]

    def write(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def keep(self):
        lines = [f"# files: {self.hash()}", *(f"# watch: {path}" for path in self.watched)]
        self.write(KEPT, "".join(f"{line}\n" for line in lines).encode())

    def hash(self):
        return hash_files(read_files(self.watched))

    def is_shadowed(self):
        (self.early / KEPT).unlink(missing_ok=True)
        environment = {"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(self.home)}
        argv = ["sh", REPO / "systemd/jetspec-generator", *[self.early] * 3]
        subprocess.run(argv, env=environment, check=True, timeout=60)
        return (self.early / KEPT).exists()


@pytest.mark.parametrize("data", AWKWARD.values(), ids=AWKWARD)
def test_both_see_an_edit_and_neither_sees_a_comment(tmp_path, data):
    units = Units(tmp_path)
    units.write("vllm.service", data)
    for name in ("B.conf", "a.conf", "é .conf", ".hidden.conf", "a.conf~", "folder.conf/a.conf"):
        units.write(f"vllm.service.d/{name}", data + name.encode())
    (units.folder / "vllm.service.d/dangling.conf").symlink_to("nowhere")
    (units.folder / "vllm.service.d/masked.conf").symlink_to("/dev/null")
    units.keep()
    kept = units.hash()
    assert not units.is_shadowed()

    units.write("vllm.service", data + b"\n  # a remark\n\n")
    assert (units.hash() != kept, units.is_shadowed()) == (False, False)
    units.write("vllm.service", data + b"\nB=2\n")
    assert (units.hash() != kept, units.is_shadowed()) == (True, True)
    units.write("vllm.service", data)
    units.write("service.d/all.conf", b"B=2\n")
    assert (units.hash() != kept, units.is_shadowed()) == (True, True)
