"""How the daemon itself runs, from its environment. The environment never sets desired state."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from jetspec.reasons import Reason, Refusal

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="JETSPEC_", env_ignore_empty=True, frozen=True)

    log_level: LogLevel = "info"
    journal_stream: str = Field(default="", validation_alias="JOURNAL_STREAM")
    watchdog_usec: int = Field(default=0, validation_alias="WATCHDOG_USEC")


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        variable = name if name.isupper() else f"JETSPEC_{name.upper()}"
        message = f"{variable} cannot be {problem['input']!r}."
        raise Refusal(Reason.INVALID_CONFIG, message, f"{problem['msg']}.") from None
