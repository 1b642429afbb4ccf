"""Methods and drafts: those that are published, and whether one fits the served model."""
