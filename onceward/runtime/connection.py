"""Connecting to Temporal, by its own `TEMPORAL_*` settings and profiles."""

from datetime import timedelta
from urllib.parse import quote, urlsplit

from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.runtime import Runtime
from temporalio.service import GrpcCompression

from onceward.core.errors import OncewardError, UsageError
from onceward.runtime import redaction
from onceward.runtime.settings import Settings, decode_keys, require

USUAL_PORT = 7233
USUAL_ADDRESS = f"127.0.0.1:{USUAL_PORT}"
# Where a dev server puts its web UI.
UI_PORT_OFFSET = 1000


class NoServer(OncewardError):
    pass


def configuration() -> ClientConnectConfig:
    try:
        return ClientConfig.load_client_connect_config()
    except Exception as error:
        raise UsageError(f"A TEMPORAL_* setting or profile is wrong: {error}") from None


def data_converter(settings: Settings) -> DataConverter:
    if not settings.encryption_keys:
        return DataConverter.default
    require("cryptography", "encryption", "ONCEWARD_ENCRYPTION_KEYS")
    from onceward.runtime.encryption import encrypting

    return encrypting(decode_keys(settings.encryption_keys))


async def connect(
    settings: Settings, address: str | None = None, runtime: Runtime | None = None
) -> Client:
    config = configuration()
    address = config["target_host"] = address or config.get("target_host") or USUAL_ADDRESS
    try:
        return await Client.connect(
            **config,
            data_converter=data_converter(settings),
            runtime=runtime,
            connect_timeout=timedelta(seconds=5),
            grpc_compression=GrpcCompression.NONE if _is_local(address) else GrpcCompression.GZIP,
        )
    except (RuntimeError, ValueError) as error:
        cause = "" if "ConnectionRefused" in str(error) else f" ({redaction.describe(error)[:300]})"
        raise NoServer(
            f"No Temporal server answers at {address}{cause}. Check TEMPORAL_ADDRESS; "
            "with none set, `onceward worker` starts a server of its own."
        ) from None


def _is_local(address: str) -> bool:
    return urlsplit(f"//{address}").hostname in ("localhost", "127.0.0.1", "::1")


def ui_link(client: Client, settings: Settings, workflow_id: str) -> str | None:
    address, base = client.service_client.config.target_host, settings.ui_url
    target = urlsplit(f"//{address}")
    if not base and _is_local(address) and target.port:
        base = f"http://localhost:{target.port + UI_PORT_OFFSET}"
    elif not base and (target.hostname or "").endswith((".tmprl.cloud", ".temporal.io")):
        base = "https://cloud.temporal.io"
    path = f"namespaces/{quote(client.namespace)}/workflows/{quote(workflow_id, safe='')}"
    return f"{base.rstrip('/')}/{path}" if base else None
