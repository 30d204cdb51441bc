"""Deployments for variants, and what KEDA is told."""

import pytest

from headrace.schemas.errors import ServiceError
from tests.support.processes import headrace

VARIANTS = {
    "main": {
        "workflow": "unit",
        "variants": {
            "stable": {"weight": 99},
            "canary": {"weight": 1},
            "europe": {"partitions": [1, 2, 4], "match": {"region": "eu"}},
            "trial": {"shadows": "europe"},
        },
    },
    "other": {"workflow": "unit", "variants": {"canary": {"weight": 1}, "third": {"weight": 1}}},
}


def scaling(rendered):
    """By Deployment: its variants, its range of replicas, and each trigger."""
    found = {}
    for scaled in (one["spec"] for one in rendered.all("ScaledObject").values()):
        name = scaled["scaleTargetRef"]["name"]
        arguments = rendered.all("Deployment")[name]["spec"]["template"]["spec"]["containers"][0]["args"]
        keys = ("consumerGroup", "topic", "partitionLimitation", "offsetResetPolicy")
        found[name] = (
            " ".join(arguments[at + 1] for at, one in enumerate(arguments) if one == "--variant"),
            (scaled["minReplicaCount"], scaled["maxReplicaCount"]),
            [tuple(map(one["metadata"].get, keys)) for one in scaled["triggers"]],
        )
    return found


def login(rendered):
    """What the scaler is given: text, or the Secret's name and key."""
    (trigger,) = rendered.one("ScaledObject")["spec"]["triggers"]
    spec = rendered.all("TriggerAuthentication")[trigger["authenticationRef"]["name"]]["spec"]
    found = {key: value for key, value in trigger["metadata"].items() if key in ("tls", "sasl")}
    found |= {one["parameter"]: (one["name"], one["key"]) for one in spec.get("secretTargetRef", ())}
    for one in spec.get("configMapTargetRef", ()):
        found[one["parameter"]] = rendered.all("ConfigMap")[one["name"]]["data"][one["key"]]
    return found


def test_each_deployment_scales_on_its_own_partitions(render):
    assert scaling(render("--partitions", 8, "--replicas", 4, endpoints=VARIANTS)) == {
        "shop-stable": (
            "stable canary third",
            (4, 8),
            [("shop", "shop.main.requests", "0,3,5-7", "earliest"), ("shop", "shop.other.requests", None, "earliest")],
        ),
        "shop-europe": ("europe", (3, 3), [("shop", "shop.main.requests", "1-2,4", "earliest")]),
        "shop-trial": ("trial", (3, 3), [("shop.main.trial", "shop.main.requests", "1-2,4", "latest")]),
    }


@pytest.mark.parametrize("start", ["latest", "2030-01-31"])
def test_what_the_workers_will_skip_is_not_counted_as_lag(render, start):
    found = scaling(render(endpoints={"main": {"workflow": "unit", "start": start}}))
    assert found["shop-default"][2] == [("shop", "shop.main.requests", None, "latest")]


def test_max_replicas_only_lowers_the_cap(render):
    found = scaling(render("--max-replicas", 4, endpoints=VARIANTS))
    assert (found["shop-stable"][1], found["shop-europe"][1]) == ((1, 4), (1, 3))


def test_pods_of_several_processes_share_the_partitions(render):
    assert scaling(render(endpoints=VARIANTS, worker={"processes": 2}))["shop-europe"][1] == (1, 2)


def test_a_plain_cluster_gets_plain_resources(render):
    rendered = render("--no-keda", "--no-pod-monitor", "--no-topics-job", "--replicas", 3)
    assert [one["kind"] for one in rendered.objects] == ["ConfigMap", "Deployment", "PodDisruptionBudget"]
    assert rendered.one("Deployment")["spec"]["replicas"] == 3


def test_the_pod_follows_the_worker_section(render):
    rendered = render("--cache-claim", "plans", worker={"drain_timeout_s": 120.5, "gpu": 3, "plan_cache": "~/plans"})
    assert rendered.pod["terminationGracePeriodSeconds"] > 120.5 + 10
    assert rendered.pod["containers"][0]["args"][-2:] == ["--gpu", "0"]
    assert rendered.service["worker"]["plan_cache"] == "/cache/plans"
    assert rendered.volumes["cache"]["persistentVolumeClaim"] == {"claimName": "plans"}


@pytest.mark.parametrize(
    ("kafka", "expected"),
    [
        (
            {"sasl": {"mechanism": "SCRAM-SHA-512", "username": "me", "password": "${PW}"}},
            {"tls": "enable", "sasl": "scram_sha512", "username": "me", "password": ("own", "PW")},
        ),
        (
            {"tls": False, "sasl": {"mechanism": "plain", "username": "${WHO}", "password_file": "pw"}},
            {"sasl": "plaintext", "username": ("own", "WHO"), "password": ("own", "kafka.sasl.password_file")},
        ),
        (
            {"tls": {"ca_file": "/etc/ca.pem", "cert_file": "both.pem", "key_password": "${PW}"}},
            {"tls": "enable", "ca": ("own", "kafka.tls.ca_file"), "keyPassword": ("own", "PW")}
            | dict.fromkeys(["cert", "key"], ("own", "kafka.tls.cert_file")),
        ),
        (
            {
                "sasl": {"mechanism": "OAUTHBEARER", "token_url": "https://a.example/t", "scope": "x y"}
                | {"username": "me", "password": "${PW}", "extensions": {"a": "1", "b": "2"}}
            },
            {"tls": "enable", "sasl": "oauthbearer", "username": "me", "password": ("own", "PW"), "scopes": "x,y"}
            | {"oauthTokenEndpointUri": "https://a.example/t", "oauthExtensions": "a=1,b=2"},
        ),
    ],
)
def test_keda_logs_in_as_the_workers_do(render, kafka, expected):
    assert login(render("--secret", "own", kafka=kafka)) == expected


def test_a_region_that_is_not_the_brokers_is_refused(write_service):
    sasl = {"mechanism": "AWS_MSK_IAM", "region": "us-east-1"}
    file = write_service("{}", kafka={"brokers": "b-1.a.kafka.eu-west-1.amazonaws.com:9098", "sasl": sasl})
    assert "the brokers are in eu-west-1" in headrace("manifests", file).stderr


def test_on_msk_the_pods_and_keda_log_in_with_their_roles(render):
    kafka = {"sasl": {"mechanism": "AWS_MSK_IAM", "region": "eu-west-1"}}
    rendered = render("--service-account", "scorer", kafka=kafka)
    assert rendered.one("Deployment")["spec"]["template"]["spec"]["serviceAccountName"] == "scorer"
    assert rendered.one("TriggerAuthentication")["spec"]["podIdentity"] == {"provider": "aws"}
    (trigger,) = rendered.one("ScaledObject")["spec"]["triggers"]
    assert trigger["metadata"].items() >= {"saslTokenProvider": "aws_msk_iam", "awsRegion": "eu-west-1"}.items()
    assert login(rendered) == {"tls": "enable", "sasl": "oauthbearer"}
    assert "--service-account" not in rendered.notes and "--service-account" in render(kafka=kafka).notes


@pytest.mark.parametrize(
    "sasl",
    [
        {"mechanism": "OAUTHBEARER", "token_file": "/var/run/token"},
        {"mechanism": "PLAIN", "username": "team-${WHO}", "password": "${PW}"},
    ],
)
def test_keda_is_left_out_where_it_could_not_log_in(render, sasl):
    rendered = render(kafka={"sasl": sasl})
    assert not rendered.all("ScaledObject")
    assert rendered.one("Deployment")["spec"]["replicas"] == 1
    assert "KEDA is left out" in rendered.notes


@pytest.mark.parametrize(
    ("brokers", "note"), [("localhost:9092", "in a pod is that pod"), ("kafka:9092", "from its own namespace")]
)
def test_brokers_that_would_be_out_of_reach_are_pointed_out(render, brokers, note):
    assert note in render(kafka={"brokers": brokers}).notes
    assert note not in render().notes


@pytest.mark.parametrize(
    ("flags", "sections", "message"),
    [
        (["--partitions", 4], {"endpoints": VARIANTS}, "need 5 partitions, not 4"),
        (
            ["--partitions", 2],
            {"endpoints": {"e": {"workflow": "unit", "variants": {"a": {"partitions": "0-1"}, "b": {}}}}},
            'leaving "b" none',
        ),
        (["--replicas", 3, "--max-replicas", 2], {}, "above --max-replicas"),
        (["--backend", "onnxruntime"], {"models": {"m": {"source": "m.plan"}}}, 'model "m" needs TensorRT'),
        (["--memory", "512m"], {}, "a size such as 512Mi"),
        (["--cpu", "0"], {}, "such as 2 or 500m"),
        (["--namespace", "My Space"], {}, "lowercase letters"),
        (["--backend", "cpu"], {}, "'--backend': expected tensorrt, or onnxruntime"),
        (["--env", "NOVALUE"], {}, "expected NAME=VALUE"),
        ([], {"endpoints": {}}, "no endpoints"),
        ([], {"delivery": "${"}, r"service.yaml:\d+: delivery: write"),
    ],
)
def test_what_could_not_work_is_refused(render, flags, sections, message):
    with pytest.raises(ServiceError, match=message):
        render(*flags, **sections)
