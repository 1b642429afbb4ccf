"""How the daemon itself runs, from its environment. The environment never sets desired state."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="JETSPEC_", env_ignore_empty=True, frozen=True)

    log_level: LogLevel = "info"
    journal_stream: str = Field(default="", validation_alias="JOURNAL_STREAM")
    watchdog_usec: int = Field(default=0, validation_alias="WATCHDOG_USEC")
