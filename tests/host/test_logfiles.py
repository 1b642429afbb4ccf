from jetspec.host.systemd.logfiles import LogFile, cut_to_last_start, measure_logs, read_logs
from jetspec.server.failures import read_failure
from tests.harness.tiers import REPO


def read_recording(name):
    return (REPO / "tests/recordings" / f"start-{name}.log").read_text()


def test_only_the_part_between_two_starts_is_read(tmp_path):
    path = tmp_path / "vllm.log"
    logs, marks = [LogFile(str(path), appended=True)], []
    for text in ("before\n", "ours\n", "after\n"):
        marks.append(measure_logs(logs))
        with path.open("a") as file:
            file.write(text)
    assert read_logs(logs, marks[1], marks[2]) == "ours\n"
    assert read_logs(logs, marks[1]) == "ours\nafter\n"

    path.write_text("new\n")  # Rotated, so both marks lie past its end.
    assert read_logs(logs, marks[1], marks[2]) == "new\n"


def test_with_no_mark_an_older_failure_of_the_real_vllm_is_passed_over():
    text = read_recording("share-too-high") + read_recording("share-too-low")
    assert read_failure(text, 1, None).remedy == "lower"
    assert read_failure(cut_to_last_start(text), 1, None).remedy == "raise"
