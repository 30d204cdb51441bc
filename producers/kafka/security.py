"""TLS and SASL, as aiokafka's settings. No message here holds a secret."""

import asyncio
import base64
import json
import ssl
import time
import urllib.request
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus, urlencode

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError
from pydantic import SecretStr

from headrace.schemas.service.kafka_spec import SaslSpec, TlsSpec
from headrace.schemas.service.service import Service

_TOKEN_TIMEOUT_S = 5


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """As a connection error it is retried, so a token server's outage is waited out."""


def security_settings(service: Service) -> dict[str, Any]:
    tls, sasl, folder = service.file.kafka.tls_in_use, service.file.kafka.sasl, service.source.folder
    settings: dict[str, Any] = {"security_protocol": f"{'SASL_' if sasl else ''}{'SSL' if tls else 'PLAINTEXT'}"}
    if tls:
        with service.source.blame(("kafka", "tls"), "kafka.tls"):
            settings["ssl_context"] = tls_context(tls, folder)
    if sasl:
        with service.source.blame(("kafka", "sasl"), "kafka.sasl"):
            password = read_secret(sasl.password, sasl.password_file, folder)
            read_secret(sasl.token, sasl.token_file, folder)
            if sasl.mechanism == "AWS_MSK_IAM" and not find_spec("aws_msk_iam_sasl_signer"):
                raise ValueError("AWS_MSK_IAM needs Headrace's msk extra: pip install '.[msk]'")
        settings |= {
            "sasl_mechanism": "OAUTHBEARER" if sasl.region else sasl.mechanism,
            "sasl_plain_username": sasl.username,
            "sasl_plain_password": password,
            "sasl_oauth_token_provider": _Tokens(sasl, password, folder),
        }
    return settings


def tls_context(tls: TlsSpec, folder: Path) -> ssl.SSLContext:
    """It verifies the server's certificate and host name."""
    try:
        context = ssl.create_default_context(cafile=tls.ca_file and folder / tls.ca_file)
    except OSError as error:
        raise ValueError(f"can't load ca_file {tls.ca_file}: {error.strerror}") from None
    if tls.cert_file:
        # With no password at all, OpenSSL would prompt for one.
        password = read_secret(tls.key_password, tls.key_password_file, folder)
        for file in filter(None, (tls.cert_file, tls.key_file)):
            read_secret(None, file, folder)
        try:
            context.load_cert_chain(folder / tls.cert_file, tls.key_file and folder / tls.key_file, password)
        except OSError as error:
            raise ValueError(
                f"the key is not cert_file's, or key_password is missing or wrong: {error.strerror}"
            ) from None
    return context


def read_secret(value: SecretStr | None, file: str | None, folder: Path) -> str:
    if not file:
        return value.get_secret_value() if value else ""
    try:
        return (folder / file).read_text("utf-8-sig", errors="replace").rstrip("\r\n")
    except OSError as error:
        raise ValueError(f"can't read {file}: {error.strerror}") from None


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, sasl: SaslSpec, password: str, folder: Path) -> None:
        self._sasl = sasl
        self._password = password
        self._folder = folder
        self._granted, self._fresh_until = "", 0.0

    async def token(self) -> str:
        try:
            if self._sasl.region:
                return await asyncio.to_thread(_signed_for_msk, self._sasl.region)
            if not self._sasl.token_url:
                return read_secret(self._sasl.token, self._sasl.token_file, self._folder)
            if time.monotonic() > self._fresh_until:
                await asyncio.to_thread(self._ask, self._sasl.token_url)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise NoToken(f"can't get an OAuth token: {type(error).__name__}: {error}") from None
        return self._granted

    def extensions(self) -> dict[str, str]:
        return self._sasl.extensions

    def _ask(self, url: str) -> None:
        form = {"grant_type": "client_credentials"} | ({"scope": self._sasl.scope} if self._sasl.scope else {})
        login = base64.b64encode(f"{quote_plus(str(self._sasl.username))}:{quote_plus(self._password)}".encode())
        request = urllib.request.Request(url, urlencode(form).encode())
        request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        with urllib.request.urlopen(request, timeout=_TOKEN_TIMEOUT_S) as response:
            grant = json.load(response)
        self._granted = str(grant["access_token"])
        self._fresh_until = time.monotonic() + float(grant.get("expires_in", 0)) / 2


def _signed_for_msk(region: str) -> str:
    """With the credentials that AWS's own tools would find."""
    from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return str(generate_auth_token(region)[0])
    except AttributeError:
        # The signer goes on with None for credentials.
        raise ValueError("found no AWS credentials") from None
    except (BotoCoreError, ClientError) as error:
        raise ValueError(f"AWS gave no credentials ({type(error).__name__})") from None
