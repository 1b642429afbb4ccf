"""Log lines: with a priority for the journal, or with a time and colour for a terminal."""

import logging
import os
import sys
from typing import Annotated, Literal

import structlog
from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings
from structlog.typing import EventDict, Processor, WrappedLogger

from jetspec.reasons import Reason, Refusal

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]
log: structlog.typing.FilteringBoundLogger = structlog.get_logger()
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "exception": 3, "critical": 2}


class Settings(BaseSettings, env_ignore_empty=True, case_sensitive=True):
    log_level: LogLevel = Field(default="info", validation_alias="JETSPEC_LOG_LEVEL")
    journal_stream: str = Field(default="", validation_alias="JOURNAL_STREAM")
    watchdog_usec: int = Field(default=0, validation_alias="WATCHDOG_USEC")


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"{problem['loc'][0]} cannot be {problem['input']!r}."
        raise Refusal(Reason.INVALID_CONFIG, message, f"{problem['msg']}.") from None


def configure_logs(level: str, journal_stream: str = "", with_status: bool = True) -> None:
    """Set up logging. `with_status=False` is for a caller that shows each status itself."""
    processors: list[Processor]
    if _is_journal(journal_stream):
        processors = [structlog.processors.format_exc_info, _render_for_journal]
    else:
        processors = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
            ),
        ]
    structlog.configure(
        processors=processors if with_status else [_drop_status, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def _drop_status(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    if "reason" in event:
        raise structlog.DropEvent
    return event


def _is_journal(stream: str) -> bool:
    """Return whether stderr is the journal. Programs that write elsewhere inherit its variable."""
    status = os.fstat(sys.stderr.fileno())
    return stream == f"{status.st_dev}:{status.st_ino}"


def _render_for_journal(_: WrappedLogger, method: str, event: EventDict) -> str:
    traceback = event.pop("exception", "")
    fields = [f"{key}={value}" for key, value in event.items() if key != "event"]
    lines = [*" ".join([event["event"], *fields]).splitlines(), *traceback.splitlines()]
    return "\n".join(f"<{_PRIORITIES.get(method, 6)}>{line}" for line in lines)
