from tests.harness.fixtures import box, make_box, make_shared_box

__all__ = ["box", "make_box", "make_shared_box"]
