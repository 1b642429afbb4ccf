"""A journal that holds nothing about the unit."""


class SilentJournal:
    def read_events(self, unit):
        return []

    def read_output(self, invocation):
        return ""
