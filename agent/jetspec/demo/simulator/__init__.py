"""A simulated vLLM: a real HTTP process with vLLM's flags, streams, metrics and failures.

It loads no model. Its timing follows from a profile (see `profile`), and it shares no code with
the rest of jetspec, so that it can catch mistakes there.
"""
