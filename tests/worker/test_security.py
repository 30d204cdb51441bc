"""TLS, SASL and ACLs, against Apache Kafka's own listeners."""

import base64
import json
import os
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import yaml
from confluent_kafka import admin

from headrace.producers import HeadraceError, SyncClient
from tests.support.certificates import make_certificates
from tests.support.kafka import apache_kafka, free_ports
from tests.support.processes import ROOT, headrace
from tests.support.waiting import wait_until
from tests.support.wire import Wire

PASSWORD = "pass,word=secret"
MODULES = "org.apache.kafka.common.security"
MSK_LOGINS = ROOT / "tests/support/MskLogins.java"
AWS = {"AWS_ACCESS_KEY_ID": "root", "AWS_SECRET_ACCESS_KEY": "aws-secret", "AWS_EC2_METADATA_DISABLED": "true"}
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "BARE": "SASL_PLAINTEXT", "MSK": "SASL_SSL"}


def token(user, lifetime=3600):
    """An unsigned JWT, which Kafka's built-in validator takes."""
    parts = ({"alg": "none"}, {"sub": user, "iat": int(time.time()) - 7200, "exp": int(time.time()) + lifetime})
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


class TokenServer(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        login = base64.b64decode(self.headers["Authorization"].split()[1])
        if (form, login) != (b"grant_type=client_credentials", b"root:pass%2Cword%3Dsecret"):
            return self.send_error(401)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps({"access_token": token("root"), "expires_in": 3600}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """`root` may do anything, and `limited` only what a test allows."""
    make_certificates(folder := tmp_path_factory.mktemp("secrets"))
    (folder / "password").write_text(f"{PASSWORD}\r\n")
    (folder / "token").write_text(f"{token('root')}\n")
    ports = dict(zip(LISTENERS, free_ports(len(LISTENERS)), strict=True))
    plain = f'{MODULES}.plain.PlainLoginModule required user_root="{PASSWORD}" user_limited="{PASSWORD}";'
    bearer = f'{MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
    protocols = LISTENERS | {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
    settings = {
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.both",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl.plain.sasl.jaas.config": plain,
        "listener.name.sasl.scram-sha-256.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "listener.name.sasl.oauthbearer.sasl.jaas.config": bearer,
        "listener.name.msk.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.msk.oauthbearer.sasl.jaas.config": bearer,
        "listener.name.msk.oauthbearer.sasl.server.callback.handler.class": MSK_LOGINS.stem,
        "listener.name.bare.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.bare.plain.sasl.jaas.config": plain,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:root;User:CN=worker",
    }
    listeners = [f"{name}://localhost:{port}" for name, port in ports.items()]
    with (
        apache_kafka(settings=settings, listeners=listeners, quick_start=True, plugin=MSK_LOGINS) as broker,
        closing(Wire(broker.address)) as wire,
        HTTPServer(("127.0.0.1", 0), TokenServer) as tokens,
    ):
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            user = admin.UserScramCredentialUpsertion(
                "root", admin.ScramCredentialInfo(mechanism, 4096), PASSWORD.encode()
            )
            wire.admin.alter_user_scram_credentials([user])["root"].result()
        addresses = {name: f"localhost:{port}" for name, port in ports.items()}
        others = {"PORT": ports["TLS"], "AT": folder, "PASSWORD": PASSWORD, "STALE": token("root", -60)}
        yield SimpleNamespace(wire=wire, env=addresses | others | {"TOKENS": f"http://127.0.0.1:{tokens.server_port}"})
        tokens.shutdown()


@pytest.fixture
def wire(secured, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    no_files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    for name, value in (secured.env | AWS | no_files).items():
        monkeypatch.setenv(name, str(value))
    return secured.wire


def connect(service, kafka):
    content = yaml.safe_load(service.file.read_text()) | {"kafka": yaml.safe_load(f"{{{kafka}}}")}
    service.file.write_text(yaml.dump(content))


TRUST = "tls: {ca_file: '${AT}/ca.pem'}"
SASL = f"brokers: '${{SASL}}', {TRUST}, sasl: "
MSK = f"brokers: '${{MSK}}', {TRUST}, sasl: "
KEYS = "cert_file: '${AT}/worker.pem', key_file: '${AT}/worker.key'"
LIMITED = SASL + "{mechanism: PLAIN, username: limited, password: '${PASSWORD}'}"


@pytest.mark.parametrize(
    "kafka",
    [
        f"brokers: '${{TLS}}', {TRUST}",
        f"brokers: '${{MUTUAL}}', tls: {{ca_file: '${{AT}}/ca.pem', {KEYS}, key_password: key-secret}}",
        "brokers: '${BARE}', tls: false, sasl: {mechanism: plain, username: root, password: '${PASSWORD}'}",
        SASL + "{mechanism: SCRAM-SHA-256, username: root, password: '${PASSWORD}'}",
        SASL + "{mechanism: SCRAM-SHA-512, username: root, password_file: '${AT}/password'}",
        SASL + "{mechanism: OAUTHBEARER, token_file: '${AT}/token'}",
        SASL + "{mechanism: OAUTHBEARER, token_url: '${TOKENS}', username: root, password: '${PASSWORD}'}",
        MSK + "{mechanism: AWS_MSK_IAM, region: eu-west-1}",
    ],
    ids=["TLS", "mutual TLS", "PLAIN", "SCRAM-256", "SCRAM-512", "token file", "token server", "MSK"],
)
def test_a_command_a_worker_and_a_client_connect(deploy, kafka):
    connect(service := deploy(create=False), kafka)
    assert headrace("topics", service.file, "--create", "--partitions", 1).returncode == 0
    worker = service.start()
    with SyncClient.from_file(service.file) as client:
        assert client.call("main", {"x": 21}).outputs["y"].tolist() == [42]
    assert "secret" not in worker.log


@pytest.mark.parametrize(
    ("kafka", "cause"),
    [
        ("brokers: '${TLS}', tls: true", "can't trust"),
        ("brokers: '${TLS}', tls: {ca_file: '${AT}/stranger.pem'}", "can't trust"),
        (f"brokers: '127.0.0.1:${{PORT}}', {TRUST}", "mismatch"),
        ("brokers: '${TLS}'", "may need kafka.tls"),
        ("brokers: '${TLS}', tls: {ca_file: missing.pem}", "can't load ca_file"),
        (f"brokers: '${{MUTUAL}}', {TRUST}", "client certificate"),
        (f"brokers: '${{MUTUAL}}', tls: {{{KEYS}}}", "key_password"),
        (f"brokers: '${{SASL}}', {TRUST}", "may need kafka.sasl"),
        ("brokers: '${BARE}', sasl: {mechanism: PLAIN, username: root, password: '${PASSWORD}'}", "tls: false"),
        ("brokers: '${BARE}', tls: false, sasl: {mechanism: OAUTHBEARER, token: secret}", "does not offer"),
        (SASL + "{mechanism: PLAIN, username: root, password: wrong-secret}", "refused the credentials"),
        (SASL + "{mechanism: SCRAM-SHA-512, username: root, password: wrong-secret}", "refused the credentials"),
        (SASL + "{mechanism: OAUTHBEARER, token: '${STALE}'}", "refused the token"),
        (SASL + "{mechanism: OAUTHBEARER, token_url: '${TOKENS}', username: root, password: secret}", "401"),
        (
            SASL + "{mechanism: OAUTHBEARER, token_url: 'http://example.invalid', username: a, password: secret}",
            "https",
        ),
        (SASL + "{mechanism: PLAIN, username: root, password_file: missing}", "can't read missing"),
        (MSK + "{mechanism: AWS_MSK_IAM, region: us-east-1}", "refused the token"),
        (MSK + "{mechanism: AWS_MSK_IAM}", "needs a region"),
        (MSK + "{mechanism: AWS_MSK_IAM, region: eu-west-1, password: wrong-secret}", "takes no password"),
        ("brokers: '${MSK}', tls: false, sasl: {mechanism: AWS_MSK_IAM, region: eu-west-1}", "only over TLS"),
        (LIMITED, "denied access to the topic"),
    ],
)
def test_a_refusal_names_its_cause_and_no_secret(deploy, kafka, cause):
    connect(service := deploy(create=False), kafka)
    with pytest.raises(HeadraceError, match=cause) as refusal, SyncClient.from_file(service.file):
        pass
    assert "-secret" not in str(refusal.value) and PASSWORD not in str(refusal.value)


def test_missing_aws_credentials_are_named(deploy, monkeypatch):
    connect(service := deploy(create=False), MSK + "{mechanism: AWS_MSK_IAM, region: eu-west-1}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(HeadraceError, match="no AWS credentials"), SyncClient.from_file(service.file):
        pass


def test_each_command_explains_wrong_credentials(deploy, tmp_path):
    connect(service := deploy(create=False), SASL + "{mechanism: PLAIN, username: root, password: wrong-secret}")
    (rows := tmp_path / "rows.jsonl").write_text('{"x": 1}\n')
    for command, *more in (["run"], ["topics"], ["replay"], ["send", "main", rows], ["load", "main", rows]):
        done = headrace(command, service.file, *more)
        assert done.returncode == 1 and "refused the credentials" in done.stderr
        assert "Traceback" not in done.stderr and "secret" not in done.stderr


def allow(wire, kind, name, *operations):
    pattern = admin.ResourcePatternType["PREFIXED" if name.endswith(".") else "LITERAL"]
    who = (admin.ResourceType[kind], name, pattern, "User:limited", "*")
    for fields in [(*who, admin.AclOperation[one], admin.AclPermissionType.ALLOW) for one in operations]:
        next(iter(wire.admin.create_acls([admin.AclBinding(*fields)]).values())).result()
        wait_until(lambda own=fields: wire.admin.describe_acls(admin.AclBindingFilter(*own)).result(), "the ACL")


def test_each_documented_acl_is_needed_and_together_they_suffice(deploy, wire):
    connect(service := deploy(delivery="exactly_once"), LIMITED)
    service.send([1, -1])
    allow(wire, "TOPIC", f"{service.group}.", "DESCRIBE", "DESCRIBE_CONFIGS")
    for topic in (service.timings, service.dead_letters):
        allow(wire, "TOPIC", topic, "WRITE")
    for kind, name, operation, named in [
        ("TRANSACTIONAL_ID", f"{service.group}.", "WRITE", "transactional id"),
        ("GROUP", service.group, "READ", "consumer group"),
        ("TOPIC", service.requests, "READ", "topic"),
        ("TOPIC", service.results, "WRITE", "topic"),
    ]:
        done = headrace("run", service.file)
        assert done.returncode == 1 and f"denied access to the {named} {name}" in done.stderr, done.stderr
        allow(wire, kind, name, operation)
    service.start()
    assert len(service.answers(2)) == 2 and len(service.letters(1)) == 1

    with SyncClient.from_file(service.file) as client:
        with pytest.raises(HeadraceError, match=f"denied access to the topic {service.requests}"):
            client.send("main", {"x": 2})
        allow(wire, "TOPIC", service.requests, "WRITE")
        allow(wire, "TOPIC", service.results, "READ")
        # The producer that failed is replaced.
        assert client.call("main", {"x": 3}).outputs["y"].tolist() == [6]

    allow(wire, "TOPIC", service.dead_letters, "READ")
    allow(wire, "TOPIC", f"{service.group}.main.replayed", "CREATE", "READ", "WRITE")
    assert "resent 1" in headrace("replay", service.file, "--send").stdout
