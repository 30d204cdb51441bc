"""No secret is printed, and each variable reaches the pods."""

import pytest

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service_file import ServiceFile
from headrace.worker.kubernetes.secrecy import is_secret_name
from tests.deploy.conftest import UNIT, one_node
from tests.support.processes import headrace

WORD = "hunter2"


def sasl(**keys):
    return {"kafka": {"sasl": {"mechanism": "PLAIN", "username": "me", **keys}}}


def table(source):
    return {"tables": {"items": {"source": source}}}


def test_secrets_in_the_shell_in_files_and_in_comments_become_references(manifests, write_service, tmp_path):
    for name in ("me.key", "me.pem", "account.json"):
        (tmp_path / name).write_text(WORD)
    file = write_service(
        UNIT,
        kafka=sasl(password="${PW}")["kafka"] | {"tls": {"cert_file": "me.pem", "key_file": "me.key"}},
        workflows=one_node("mine", credentials_file="account.json", headers={"Authorization": "Bearer ${KEY}"}),
        schema_registry={"url": "https://schemas.example", "username": "me", "password_file": "account.json"},
        **table("${STORE:-tables/items}"),
    )
    file.write_text(f"# password: {WORD}\n{file.read_text()}")
    rendered = manifests(file, "--secret-env", "OWN", env=dict.fromkeys(["PW", "KEY", "STORE", "OWN"], WORD))
    assert WORD not in rendered.text + rendered.notes
    assert rendered.paths == {"service.yaml"}
    for name in ("PW", "KEY", "STORE", "OWN"):
        assert rendered.environment[name] == {"name": "shop", "key": name}
        assert f'--from-literal={name}="${name}"' in rendered.notes
    keys = {"kafka.tls.cert_file", "kafka.tls.key_file", "workflows.unit.nodes.only.config.credentials_file"}
    keys |= {"schema_registry.password_file"}
    assert {one["key"] for one in rendered.volumes["secrets"]["secret"]["items"]} == keys
    assert rendered.service["kafka"]["tls"]["key_file"] == "/secrets/kafka.tls.key_file"


@pytest.mark.parametrize(
    ("flags", "sections", "message"),
    [
        ([], sasl(password=WORD), r"service.yaml:\d+: kafka.sasl.password holds a secret"),
        ([], sasl(password=f"${{PW:-{WORD}}}"), "holds a secret"),
        ([], sasl(password=f"{WORD}${{PW}}"), "holds a secret"),
        ([], {"kafka": {"tls": {"enabled": False, "key_password": WORD}}}, "key_password holds a secret"),
        ([], {"schema_registry": {"url": "https://a", "username": "me", "password": WORD}}, "password holds a secret"),
        ([], table(f"redis://:{WORD}@store:6379"), "tables.items.source holds a secret"),
        ([], table(f"${{STORE:-rediss://me:{WORD}@store}}"), "holds a secret"),
        ([], table(f"redis://store:6379?db=1&password={WORD}"), "tables.items.source holds a secret"),
        ([], {"workflows": one_node("mine", url=f"https://a.example/v1?api_key={WORD}")}, "url holds a secret"),
        ([], {"workflows": one_node("mine", url=f"https://a.example/b?X-Amz-Signature={WORD}")}, "url holds a secret"),
        ([], {"workflows": one_node("mine", url=f"https://{WORD}@a.example")}, "url holds a secret"),
        (["--env", f"OTEL_EXPORTER_OTLP_HEADERS=x-team={WORD}"], {}, "pass --secret-env OTEL_EXPORTER_OTLP_HEADERS"),
        ([], {"workflows": one_node("fetch", headers={"X-Mine": WORD})}, "X-Mine holds a secret"),
        ([], {"workflows": one_node("mine", service={"apiKey": WORD})}, "apiKey holds a secret"),
        ([], {"workflows": one_node("mine", login=f"${{HUB_TOKEN:-{WORD}}}")}, "login holds a secret"),
        (["--env", f"PW={WORD}"], sasl(password="${PW}"), "PW would be printed"),
        (["--env", f"STORE=redis://:{WORD}@store"], table("${STORE}"), "STORE would be printed"),
        (["--env", f"HF_TOKEN={WORD}"], {}, "pass --secret-env HF_TOKEN"),
        (["--secret-env", f"PW={WORD}"], {}, "a variable's name alone"),
        (["--secret-env", "WHO"], {"name": "${WHO}"}, "WHO can't be secret"),
        ([], {"name": "${WHO}"}, "WHO is not set"),
    ],
)
def test_a_secret_that_would_be_printed_is_refused(render, flags, sections, message):
    with pytest.raises(ServiceError, match=message) as refused:
        render(*flags, **sections)
    assert WORD not in str(refused.value)


def test_a_refusal_is_one_line_with_status_2(write_service):
    done = headrace("manifests", write_service(UNIT, **sasl(password=WORD)))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_every_key_that_the_service_file_types_as_secret_is_known():
    secret = {
        key
        for section in ServiceFile.model_json_schema()["$defs"].values()
        for key, schema in section.get("properties", {}).items()
        if "writeOnly" in str(schema)
    }
    assert "password" in secret
    assert {key for key in secret if not is_secret_name(key)} == {"source"}


def test_words_that_only_look_secret_are_left_alone(render):
    workflows = one_node("mine", pad_token="[PAD]", headers={"Accept": "image/*"}, text="$${NOT_ONE}")
    workflows["unit"]["nodes"]["only"]["config"]["url"] = "https://a.example/@me?sort_key=name&token=${TOKEN}"
    workflows["unit"]["inputs"] = {"password": "str"}
    assert render(workflows=workflows).service["workflows"] == workflows


def test_what_decides_the_resources_is_taken_from_the_shell_and_pinned(render):
    sections = {"name": "shop-${STAGE}", "kafka": {"brokers": "${KAFKA_BROKERS:-localhost:9092}"}}
    workflows = one_node("mine", stage="${STAGE}", limit="${LIMIT:-4}")
    rendered = render(env={"STAGE": "test", "KAFKA_BROKERS": "a.b:1,c.d:2"}, workflows=workflows, **sections)
    assert {"STAGE": "test", "KAFKA_BROKERS": "a.b:1,c.d:2"}.items() < rendered.environment.items()
    assert "LIMIT" not in rendered.environment
    trigger = rendered.one("ScaledObject")["spec"]["triggers"][0]["metadata"]
    assert (trigger["consumerGroup"], trigger["bootstrapServers"]) == ("shop-test", "a.b:1,c.d:2")

    rendered = render("--env", "STAGE=live", env={"STAGE": "test"}, **sections)
    assert rendered.environment["KAFKA_BROKERS"] == {"name": "shop-live", "key": "KAFKA_BROKERS"}
    assert rendered.one("ScaledObject")["spec"]["triggers"][0]["metadata"]["bootstrapServersFromEnv"] == "KAFKA_BROKERS"


def test_an_address_that_a_pod_would_take_for_itself_is_noted(render):
    sections = {"schema_registry": {"url": "${REGISTRY:-http://localhost:8081}"}, **table("redis://:${PW}@127.0.0.1")}
    notes = render(**sections).notes
    assert "schema_registry.url names localhost" in notes and "tables.items.source names localhost" in notes
    assert "schema_registry" not in render("--env", "REGISTRY=http://localhost.example", **sections).notes


def test_a_variable_that_nothing_uses_gets_a_note(render):
    flags = ["--env", "KAFKA_BROKER=a.b:1", "--env", "OTEL_SERVICE_NAME=x", "--secret-env", "MINE"]
    notes = render(*flags, kafka={"brokers": "${KAFKA_BROKERS:-k.svc:9092}"}).notes
    assert 'KAFKA_BROKER: neither the service file nor Headrace uses it; did you mean "KAFKA_BROKERS"?' in notes
    assert "--secret-env MINE: neither" in notes and "OTEL" not in notes
