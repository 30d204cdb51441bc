"""KEDA's resources, which scale each Deployment on the lag of its own partitions."""

from headrace.schemas.service.endpoints import spell_partitions
from headrace.schemas.service.source import Where
from headrace.worker.kubernetes.files import secret_key
from headrace.worker.kubernetes.fleets import Fleet
from headrace.worker.kubernetes.objects import Object, Owner
from headrace.worker.kubernetes.secrecy import HIDDEN
from headrace.worker.kubernetes.template import BROKERS, Template
from headrace.worker.process.workloads import Workload

_VERSION = "keda.sh/v1alpha1"
_MECHANISMS = {
    "PLAIN": "plaintext",
    "SCRAM-SHA-256": "scram_sha256",
    "SCRAM-SHA-512": "scram_sha512",
    "OAUTHBEARER": "oauthbearer",
    "AWS_MSK_IAM": "oauthbearer",
}
# KEDA's default is 1.0.0, and Kafka 4 keeps the protocol only from this one on.
_PROTOCOL = "2.1.0"
_TLS, _SASL = ("kafka", "tls"), ("kafka", "sasl")


class CannotLogIn(Exception):
    """KEDA has no way to reach Kafka as the workers do."""


class Keda:
    def __init__(self, owner: Owner, template: Template, secret: str) -> None:
        self._owner, self._template, self._secret = owner, template, secret
        self._name = owner.name("keda")
        #: The scaler's parameters: those given in the open, and the Secret's keys for the rest.
        self._plain: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        kafka, variable = template.service.file.kafka, template.variable_at(BROKERS)
        self._connection = {"bootstrapServersFromEnv": variable} if variable else {}
        self._connection = self._connection or {"bootstrapServers": ",".join(kafka.brokers)}
        self._connection["version"] = _PROTOCOL
        if tls := kafka.tls_in_use:
            self._connection["tls"] = "enable"
            self._take("ca", (*_TLS, "ca_file"))
            self._take("cert", (*_TLS, "cert_file"))
            self._take("key", (*_TLS, "key_file" if tls.key_file else "cert_file"))
            self._take("keyPassword", (*_TLS, "key_password_file" if tls.key_password_file else "key_password"))
        if sasl := kafka.sasl:
            if sasl.token or sasl.token_file:
                raise CannotLogIn("it takes no OAuth token, only a token_url")
            self._connection["sasl"] = _MECHANISMS[sasl.mechanism]
            self._take("username", (*_SASL, "username"))
            self._take("password", (*_SASL, "password_file" if sasl.password_file else "password"))
            self._take("oauthTokenEndpointUri", (*_SASL, "token_url"))
            if sasl.region:
                self._connection |= {"saslTokenProvider": "aws_msk_iam", "awsRegion": self._open((*_SASL, "region"))}
            if sasl.scope:
                self._plain["scopes"] = ",".join(sasl.scope.split())
            if pairs := [f"{name}={self._open((*_SASL, 'extensions', name))}" for name in sasl.extensions]:
                self._plain["oauthExtensions"] = ",".join(pairs)

    def authentication(self) -> list[Object]:
        objects, labels, spec = [], self._owner.labels(), dict[str, object]()
        if "awsRegion" in self._connection:
            spec["podIdentity"] = {"provider": "aws"}
        if self._keys:
            spec["secretTargetRef"] = [_reference(name, self._secret, key) for name, key in self._keys.items()]
        if self._plain:
            spec["configMapTargetRef"] = [_reference(name, self._name, name) for name in self._plain]
            objects.append(self._owner.object("v1", "ConfigMap", self._name, labels, data=self._plain))
        if spec:
            objects.append(self._owner.object(_VERSION, "TriggerAuthentication", self._name, labels, spec=spec))
        return objects

    def scaled_object(self, fleet: Fleet, deployment: Object, replicas: range, lag: int) -> Object:
        name, labels = deployment["metadata"]["name"], deployment["metadata"]["labels"]
        spec = {
            "scaleTargetRef": {"name": name},
            "minReplicaCount": replicas[0],
            "maxReplicaCount": replicas[-1],
            "triggers": [self._trigger(workload, partitions, lag) for workload, partitions in fleet.partitions.items()],
        }
        return self._owner.object(_VERSION, "ScaledObject", name, labels, spec=spec)

    def _trigger(self, workload: Workload, partitions: list[int], lag: int) -> Object:
        metadata = self._connection | {
            "consumerGroup": workload.group(self._template.service),
            "topic": workload.endpoint.topics.requests,
            "lagThreshold": str(lag),
            # Until a first commit, KEDA's earliest counts the whole partition, also what lies before a starting time.
            "offsetResetPolicy": "earliest" if workload.start == "earliest" else "latest",
        }
        if workload.endpoint.tagged_partitions:
            metadata["partitionLimitation"] = spell_partitions(partitions).replace(" ", "")
        login = {"authenticationRef": {"name": self._name}} if self.authentication() else {}
        return {"type": "kafka", "metadata": metadata, **login}

    def _take(self, parameter: str, where: Where) -> None:
        if not self._template.known(where):
            return
        if str(where[-1]).endswith("_file"):
            self._keys[parameter] = secret_key(where)
        elif variable := self._template.variable_at(where):
            self._keys[parameter] = variable
        else:
            self._plain[parameter] = self._open(where)

    def _open(self, where: Where) -> str:
        if HIDDEN in (text := self._template.known(where) or ""):
            raise CannotLogIn(f"it can't put {'.'.join(map(str, where))} together from parts of the Secret")
        return text


def _reference(parameter: str, name: str, key: str) -> Object:
    return {"parameter": parameter, "name": name, "key": key}
