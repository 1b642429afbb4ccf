"""How the daemon itself runs, from its environment. The environment never sets desired state."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings

from jetspec.reasons import Reason, Refusal

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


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
