"""What command/ believes about systemd, checked against a real one."""

import json

import pytest

from jetspec.command.expand import expand_line, parse_environment_file
from jetspec.command.unit import (
    ExecLine,
    UnitCommand,
    escape_literal,
    format_directives,
    format_exec_line,
)
from tests.command.install import read_command, reload_and_run

pytestmark = pytest.mark.systemd

AWKWARD = (
    *("", " ", "two words", ";", "\\;", "\\", "ends\\", "\\n", "\\x41", "'", '"', "'a'", '"a"'),
    *("%", "%%", "%n", "100%i", "$", "$$", "$HOME", "${HOME}", "a$HOME", "$(id)", "`id`", "#", "-"),
    *("\n", "a\nExecStartPre=/bin/false", "\r", "\t", "\x01", "\x7f", "\x85", "é→😀", "\u2028"),
    '{"method":"eagle3","model":"a\\u0020b","ranges":[[1,2,5]]}',
)
REPORT = "/run/report.json"
PROGRAM = "/usr/bin/python3"
# sys.argv drops argv[0], and Python may add variables; /proc has both as they were passed.
CODE = (
    "import json; r = lambda n: open('/proc/self/' + n, 'rb').read().decode().split('\\0')[:-1]; "
    f"json.dump([r('cmdline'), r('environ')], open('{REPORT}', 'w'))"
)
FLAGS = [(), ("ignore-failure",), ("no-env-expand",), ("privileged",), ("no-setuid",), ("ambient",)]


@pytest.fixture
def box(make_box):
    return make_box(source=False, simulator=False)


def run(box, *directives):
    box.path(REPORT).unlink(missing_ok=True)
    text = "\n".join(["[Service]", "Type=oneshot", *directives, ""])
    box.write("/run/systemd/system/probe.service", text)
    reload_and_run(box, "probe.service")
    argv, environment = json.loads(box.read(REPORT))
    return argv, dict(entry.split("=", 1) for entry in environment)


def test_awkward_words_arrive_whole_under_every_prefix(box):
    for flags in [*FLAGS, ("ignore-failure", "no-env-expand", "privileged")]:
        for name in (PROGRAM, "another name"):
            wanted = [name, "-c", CODE, *AWKWARD]
            written = wanted if "no-env-expand" in flags else map(escape_literal, wanted)
            line = ExecLine(PROGRAM, tuple(written), flags)
            argv, _ = run(box, f"ExecStart={format_exec_line(line)}")
            assert argv == wanted == expand_line(line, {})
            (back,) = read_command(box, "probe.service").lines
            assert (back.path, back.argv, set(back.flags)) == (PROGRAM, line.argv, set(flags))


def test_awkward_values_arrive_whole_in_the_environment(box):
    line = ExecLine(PROGRAM, (PROGRAM, "-c", CODE))
    wanted = {f"V{index}": word for index, word in enumerate(AWKWARD)}
    directives = format_directives(UnitCommand((line,)), UnitCommand((line,), wanted))
    _, environment = run(box, f"ExecStart={format_exec_line(line)}", *directives)
    assert {name: environment.get(name) for name in wanted} == wanted


def test_variables_expand_as_predicted(box):
    text = (
        "# comment\n; comment\n  PLAIN = two  words  \nEMPTY=\nno equals sign\nexport NOT=1\n"
        "SINGLE='a \\ \"b\"\nc'\n"
        'DOUBLE="a \\" \\$ \\n b\\\nc" \'d\' e f\n'
        "BARE=a\\ b 'c' \"d\" \\\n  e # f\\ \nCRLF=x\r\n"
        'SPLIT=-a \'{"b": 1}\' "c d"e f\\\\ g \'\' {"h":"i"} \'j\\\\\'k\' "open\n'
        "LAST=1\nLAST=2"
    )
    box.write("/run/probe.env", text)
    variables = parse_environment_file(text)
    words = [form.replace("V", name) for name in variables for form in ("$V", "${V}", "x${V}y$V")]
    words += ["$UNSET", "${UNSET}", "$$PLAIN", "$${PLAIN}", "$$${PLAIN}", "${PLAIN:-x}", "${PLAIN"]
    words += ["$PLAIN/x", "a$", "$", "${}", "${UNSET:-${PLAIN}}", "${PLAIN%x}"]
    line = ExecLine(PROGRAM, (PROGRAM, "-c", CODE, *words))
    argv, environment = run(
        box, "EnvironmentFile=/run/probe.env", f"ExecStart={format_exec_line(line)}"
    )
    assert len(variables) == 8
    assert {name: environment.get(name) for name in variables} == variables
    assert argv == expand_line(line, variables)
