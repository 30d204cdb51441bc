"""The pods: a worker, and the one that creates topics."""

import math
from collections.abc import Sequence
from importlib.metadata import version

from headrace.worker.kubernetes.files import CACHE, DATA, SECRETS, SERVICE, Files
from headrace.worker.kubernetes.objects import Object, Owner, digest
from headrace.worker.kubernetes.settings import Settings
from headrace.worker.kubernetes.template import Template

_USER = 10001
_GPU = "nvidia.com/gpu"
# After its drain a worker may take 10 s to close, and it then exits by itself.
_AFTER_DRAIN_S = 20


class Pods:
    def __init__(self, owner: Owner, template: Template, files: Files, settings: Settings) -> None:
        self._template, self._files, self._settings = template, files, settings
        # A change makes a new ConfigMap, so pods roll, and those not yet replaced keep the old one.
        self.config_map = owner.name(digest([files.config, files.items]))
        self.secret = settings.secret or owner.name()
        self.data_claim = settings.data_claim or owner.name("data")
        self.image = settings.image or f"headrace-{'gpu' if settings.gpu else 'cpu'}:{version('headrace')}"

    def worker(self, variants: Sequence[str]) -> Object:
        settings, file = self._settings, self._template.service.file
        arguments = ["run", str(self._files.service_file), "--backend", "tensorrt" if settings.gpu else "onnxruntime"]
        arguments += ["--http", f"0.0.0.0:{settings.port}", *(part for one in variants for part in ("--variant", one))]
        # A pod sees only the GPU that it was given.
        arguments += ["--gpu", "0"] if file.worker.gpu else []
        volumes: dict[str, Object] = {str(CACHE): _claim(settings.cache_claim)}
        if self._files.needs_volume:
            volumes[str(DATA)] = _claim(self.data_claim, readOnly=True)
        resources = _resources(settings.cpu or "2", settings.memory or ("8Gi" if settings.gpu else "2Gi"))
        if settings.gpu:
            resources["limits"][_GPU] = 1
        pod = self._pod("worker", arguments, resources, volumes)
        pod["containers"][0] |= {
            "ports": [{"name": "http", "containerPort": settings.port}],
            # On /readyz, it would kill a pod for a long engine build or a broker outage.
            "startupProbe": _probe("/healthz", period=2, failures=150),
            "readinessProbe": _probe("/readyz", period=5, failures=2),
            "livenessProbe": _probe("/healthz", period=10, failures=6),
        }
        pod["terminationGracePeriodSeconds"] = math.ceil(file.worker.drain_timeout_s) + _AFTER_DRAIN_S
        if settings.gpu:
            pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
        return pod

    def topics(self) -> Object:
        arguments = ["topics", str(self._files.service_file), "--create"]
        for flag, count in (("--partitions", self._settings.partitions), ("--replicas", self._settings.topic_replicas)):
            arguments += [flag, str(count)] if count else []
        pod = self._pod("topics", arguments, _resources("100m", "512Mi"), {str(CACHE): _claim(None)})
        return pod | {"restartPolicy": "Never"}

    def _pod(self, name: str, arguments: list[str], resources: Object, volumes: dict[str, Object]) -> Object:
        items = [{"key": key, "path": path} for key, path in self._files.items.items()]
        volumes = {
            str(SERVICE): {"configMap": {"name": self.config_map, "items": items}},
            "/tmp": _claim(None),
        } | volumes
        if self._files.secret:
            items = [{"key": key, "path": key} for key in self._files.secret]
            volumes[str(SECRETS)] = {"secret": {"secretName": self.secret, "items": items, "defaultMode": 0o440}}
        container = {
            "name": name,
            "image": self.image,
            "command": ["headrace"],
            "args": list(map(_literal, arguments)),
            "env": self._environment(),
            "resources": resources,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": path[1:], "mountPath": path} | ({} if path in ("/tmp", str(CACHE)) else {"readOnly": True})
                for path in volumes
            ],
        }
        account = self._settings.service_account
        return ({"serviceAccountName": account} if account else {}) | {
            "automountServiceAccountToken": False,
            # A Service named kafka would otherwise set KAFKA_PORT and more, which a service file may use.
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "runAsGroup": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container],
            "volumes": [{"name": path[1:], **volume} for path, volume in volumes.items()],
        }

    def _environment(self) -> list[Object]:
        template = self._template
        uses_hub = any("hf://" in (template.known(where) or "") for where in template.texts)
        secret = ({"HF_TOKEN": False} if uses_hub else {}) | template.secret
        plain = {"HOME": str(CACHE), "XDG_CACHE_HOME": str(CACHE)} | template.plain
        environment: list[Object] = [
            {"name": name, "value": _literal(value)} for name, value in plain.items() if name not in secret
        ]
        for name, required in secret.items():
            reference = {"name": self.secret, "key": name} | ({} if required else {"optional": True})
            environment.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
        return environment


def _literal(text: str) -> str:
    """The kubelet expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def _claim(name: str | None, **options: bool) -> Object:
    return {"persistentVolumeClaim": {"claimName": name, **options}} if name else {"emptyDir": {}}


def _resources(cpu: str, memory: str) -> Object:
    """No CPU limit, because a throttled worker misses its heartbeats."""
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": memory}}


def _probe(path: str, period: int, failures: int) -> Object:
    timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": path, "port": "http"}, **timing}
