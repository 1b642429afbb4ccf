"""Measurements and failures under named conditions, and the verdicts derived from them."""
