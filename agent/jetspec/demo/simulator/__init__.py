"""A simulated vLLM: a real HTTP process with vLLM's flags, streams, metrics and failures.

It loads no model. Its timing follows from a profile (see `profile`), and it shares no code with
the rest of jetspec, so that it can catch mistakes there.

It serves /health, /version, /metrics, /v1/models and both kinds of completion, on 127.0.0.1 unless
it is given --host. A token is a word, and an answer depends on the prompt alone. Flags that it does
not know are ignored, unless they look like speculation's.
"""
