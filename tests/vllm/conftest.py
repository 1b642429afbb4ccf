from tests.harness.fixtures import make_box

__all__ = ["make_box"]
