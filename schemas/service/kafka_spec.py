"""The `kafka` section of a service file."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from headrace.schemas.service.section import Section


def _brokers(value: object) -> object:
    addresses = value.split(",") if isinstance(value, str) else value
    if not isinstance(addresses, list) or not addresses:
        raise ValueError("expected HOST:PORT, or several")
    addresses = [str(address).strip() for address in addresses]
    if not all(re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?", address) for address in addresses):
        raise ValueError("expected HOST:PORT, or several, with no scheme")
    return addresses


def _token_url(value: str) -> str:
    url = urlsplit(value)
    if url.scheme != "https" and not (url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")):
        raise ValueError("expected an https:// address, because the secret is sent to it")
    return value


class TlsSpec(Section):
    enabled: bool = True
    ca_file: str | None = None
    """The authorities that sign the brokers' certificates, in PEM. The default is the system's."""
    cert_file: str | None = None
    """For mutual TLS: this client's certificate, in PEM."""
    key_file: str | None = None
    """The certificate's key, unless cert_file holds it."""
    key_password: SecretStr | None = None
    key_password_file: str | None = None

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self


class SaslSpec(Section):
    mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"],
        BeforeValidator(lambda name: str(name).upper()),
    ]
    username: str | None = None
    """With token_url, the OAuth client's id."""
    password: SecretStr | None = None
    """With token_url, the OAuth client's secret."""
    password_file: str | None = None
    token: SecretStr | None = None
    """For OAUTHBEARER."""
    token_file: str | None = None
    """For OAUTHBEARER. It is read for each new connection."""
    token_url: Annotated[str, AfterValidator(_token_url)] | None = None
    """For OAUTHBEARER: where to ask for tokens, by the client credentials grant."""
    scope: str | None = None
    """For token_url."""
    region: str | None = None
    """For AWS_MSK_IAM: the cluster's AWS region."""
    extensions: dict[str, str] = {}
    """For OAUTHBEARER: the SASL extensions that the brokers ask for."""

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.mechanism == "AWS_MSK_IAM":
            if not re.fullmatch(r"[a-z]+(-[a-z0-9]+)+", self.region or ""):
                raise ValueError("AWS_MSK_IAM needs a region, such as eu-west-1")
            if others := self.model_dump(exclude_defaults=True).keys() - {"mechanism", "region"}:
                raise ValueError(f"AWS_MSK_IAM uses AWS's own credentials, so it takes no {', '.join(sorted(others))}")
            return self
        if self.region:
            raise ValueError("region is only for AWS_MSK_IAM")
        tokens = sum(map(bool, (self.token, self.token_file, self.token_url)))
        if tokens != (self.mechanism == "OAUTHBEARER"):
            raise ValueError("OAUTHBEARER takes one of token, token_file and token_url, and other mechanisms none")
        if not (self.token or self.token_file) and not (
            self.username and bool(self.password) != bool(self.password_file)
        ):
            raise ValueError("give a username, and either password or password_file")
        return self


def _tls(value: object) -> object:
    return {"enabled": value} if isinstance(value, bool | str) else value


class KafkaSpec(Section):
    brokers: Annotated[tuple[str, ...], BeforeValidator(_brokers, str | list[str])] = ("localhost:9092",)
    """HOST:PORT, as a list or separated by commas."""
    session_timeout_ms: Annotated[int, Field(ge=1000)] = 10_000
    """How long the group waits for a silent worker before it moves that worker's partitions."""
    tls: Annotated[TlsSpec, BeforeValidator(_tls, bool | TlsSpec)] | None = None
    """true, false, or its settings. The default is true with sasl, and otherwise false."""
    sasl: SaslSpec | None = None

    @model_validator(mode="after")
    def _check_msk(self) -> Self:
        if self.sasl and (region := self.sasl.region):
            if not self.tls_in_use:
                raise ValueError("AWS_MSK_IAM works only over TLS")
            for named in re.findall(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com", ",".join(self.brokers)):
                if named != region:
                    raise ValueError(f"sasl.region is {region}, but the brokers are in {named}")
        return self

    @property
    def tls_in_use(self) -> TlsSpec | None:
        tls = self.tls or TlsSpec(enabled=bool(self.sasl))
        return tls if tls.enabled else None
