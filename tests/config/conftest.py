import pytest

from jetspec.config.prompts import read_prompts


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(tmp_path / name)

    return read
