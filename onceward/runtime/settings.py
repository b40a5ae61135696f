"""`ONCEWARD_*` settings, from the environment or a `.env` file in the working folder."""

import base64
import difflib
import io
import os
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal

import dotenv
import dotenv.parser
import platformdirs
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from onceward.core import names
from onceward.core.errors import UsageError

PREFIX = "ONCEWARD_"
_OURS = (PREFIX, "OPENAI_", "TEMPORAL_", "OTEL_")
HttpUrl = Annotated[str, Field(pattern=r"^https?://\S+$")]
LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]


def data_folder() -> Path:
    return platformdirs.user_data_path("onceward")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, str_strip_whitespace=True
    )

    app: str | None = None
    model: str = "gpt-5.5"
    task_queue: str = names.TASK_QUEUE
    store: str = Field(default_factory=lambda: str(data_folder() / "results"))
    encryption_keys: SecretStr | None = None
    metrics: Annotated[str, Field(pattern=r"^([\d.]+|\[[\da-f:]+\]):\d{1,5}$")] | None = None
    ui_url: HttpUrl | None = None
    searxng_url: HttpUrl | None = None
    log_level: LogLevel = "INFO"

    @field_validator("encryption_keys")
    @classmethod
    def _check_keys(cls, keys: SecretStr | None) -> SecretStr | None:
        if keys and any(len(key) != 32 for key in decode_keys(keys)):
            raise ValueError("each key must be 32 bytes in base64: openssl rand -base64 32")
        return keys


def decode_keys(keys: SecretStr) -> list[bytes]:
    parts = keys.get_secret_value().split(",")
    return [base64.b64decode(part.strip(), validate=True) for part in parts]


def load() -> Settings:
    """`.env` goes into the environment, where Temporal, OpenAI and tools look for theirs."""
    if (path := Path(".env")).is_file():
        _export(path)
    known = [PREFIX + name.upper() for name in Settings.model_fields]
    for name in os.environ.keys() - known:
        # A misspelt key list would silently leave payloads unencrypted.
        if name.startswith(PREFIX) and (close := difflib.get_close_matches(name, known, 1, 0.93)):
            raise UsageError(f"{name} is not a setting. Did you mean {close[0]}?")
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise UsageError(f"{PREFIX}{str(problem['loc'][0]).upper()} is wrong: {reason}") from None


def _export(path: Path) -> None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8: {error}") from None
    for line in dotenv.parser.parse_stream(io.StringIO(text)):
        key = line.key or ""  # Other programs may share the file, with names of any shape.
        named = not key.startswith(_OURS) or (key.isidentifier() and line.value is not None)
        if line.error or not named or "\0" in line.original.string:
            number = line.original.line + line.original.string.removesuffix(
                line.original.string.lstrip()
            ).count("\n")
            raise UsageError(f"Line {number} of {path} is not NAME=value in UTF-8.")
    dotenv.load_dotenv(stream=io.StringIO(text))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import what an optional feature needs, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f"{purpose} needs the `{extra}` extra: pip install '.[{extra}]' in Onceward's folder."
        ) from None
