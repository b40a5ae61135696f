import os
from pathlib import Path

import pytest

from onceward.core.errors import UsageError
from onceward.runtime import settings


@pytest.mark.parametrize(
    "text",
    [
        "ONCEWARD_MODEL=m\nPASSED_THROUGH\nmy.key=1\nOPENAI_API_KEY=k",
        "\ufeffONCEWARD_MODEL=m\r\nOPENAI_API_KEY=k\r\n",
        "# Mine\n\nexport ONCEWARD_MODEL = \"m\"  # why\n  OPENAI_API_KEY='k' \nONCEWARD_STORE=\n",
    ],
)
def test_a_dotenv_file_as_people_save_it(text):
    Path(".env").write_bytes(text.encode())
    assert settings.load().model == "m" and os.environ["OPENAI_API_KEY"] == "k"


def test_the_environment_wins(monkeypatch):
    Path(".env").write_text("ONCEWARD_MODEL=file")
    monkeypatch.setenv("ONCEWARD_MODEL", "environment")
    assert settings.load().model == "environment"


@pytest.mark.parametrize(
    "content, cause",
    [
        ("A=1".encode("utf-16"), "as UTF-8"),
        ("A=1".encode("utf-16-le"), "Line 1"),
        (b"A=1\n\nONCEWARD_MODEL: m", "Line 3"),
        (b'A="open', "Line 1"),
        (b"ONCEWARD_METRICS=9464", "ONCEWARD_METRICS is wrong"),
        (b"ONCEWARD_LOG_LEVEL=loud", "ONCEWARD_LOG_LEVEL is wrong"),
        (b"ONCEWARD_ENCRYPTION_KEYS=aHVudGVyMg==", "ONCEWARD_ENCRYPTION_KEYS is wrong: each key"),
        (b"ONCEWARD_ENCRYPTION_KEY=x", "Did you mean ONCEWARD_ENCRYPTION_KEYS"),
    ],
)
def test_a_mistake_is_named(content, cause):
    Path(".env").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        settings.load()
