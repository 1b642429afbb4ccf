"""How the daemon itself runs, from its environment. The environment never sets desired state."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from jetspec.reasons import Reason, Refusal

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseModel, frozen=True):
    log_level: LogLevel = Field(default="info", validation_alias="JETSPEC_LOG_LEVEL")
    journal_stream: str = Field(default="", validation_alias="JOURNAL_STREAM")
    watchdog_usec: int = Field(default=0, validation_alias="WATCHDOG_USEC")


def read_settings() -> Settings:
    try:
        return Settings.model_validate({k.upper(): v for k, v in os.environ.items() if v})
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"{problem['loc'][0]} cannot be {problem['input']!r}."
        raise Refusal(Reason.INVALID_CONFIG, message, f"{problem['msg']}.") from None
