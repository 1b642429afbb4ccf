from tests.harness.fixtures import box, make_box

__all__ = ["box", "make_box"]
