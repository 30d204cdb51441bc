"""All of a service's resources, and what its owner must still provide."""

import difflib
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.schemas.service.source import VARIABLE
from headrace.worker.kubernetes.files import DATA, Files
from headrace.worker.kubernetes.fleets import Fleet, fleets_of
from headrace.worker.kubernetes.keda import CannotLogIn, Keda
from headrace.worker.kubernetes.objects import Object, Owner, digest
from headrace.worker.kubernetes.pods import Pods
from headrace.worker.kubernetes.settings import Settings
from headrace.worker.kubernetes.template import BROKERS, LOOPBACK, Template

_LOOPBACK_URL = re.compile(r"\w+://([^/@]*@)?(localhost|127\.[\d.]+|\[::1\])([:/?]|$)")
# What Headrace reads, itself or through its libraries.
_OWN_VARIABLES = ("HEADRACE_SPANS_PER_SECOND", "HOME", "XDG_CACHE_HOME", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_LIBRARY_PREFIXES = ("OTEL_", "HF_", "AWS_", "GOOGLE_", "AZURE_", "CUDA_", "NVIDIA_", "SSL_CERT_", "PYTHON")


class Manifests:
    def __init__(self, template: Template, settings: Settings) -> None:
        self._template, self._settings, service = template, settings, template.service
        for name, model in service.file.models.items():
            if not settings.gpu and (model.backend == "tensorrt" or model.source.endswith(".plan")):
                message = f'model "{name}" needs TensorRT, and with --backend onnxruntime the pods have no GPU'
                raise service.source.error(("models", name), message)
        self._owner = Owner(service.name, settings.namespace)
        self._fleets = fleets_of(service, settings.partitions)
        self._files = Files(template, settings)
        self._pods = Pods(self._owner, template, self._files, settings)
        self._keda, self._why_no_keda = None, None
        try:
            self._keda = Keda(self._owner, template, self._pods.secret) if settings.keda else None
        except CannotLogIn as error:
            self._why_no_keda = str(error)

    def objects(self) -> Iterator[Object]:
        owner, settings = self._owner, self._settings
        yield owner.object(
            "v1", "ConfigMap", self._pods.config_map, owner.labels(), immutable=True, **self._files.config
        )
        if settings.topics_job:
            yield self._job()
        if self._keda:
            yield from self._keda.authentication()
        for fleet in self._fleets:
            yield (deployment := self._deployment(fleet))
            yield self._budget(deployment)
            if self._keda:
                yield self._keda.scaled_object(fleet, deployment, self._replicas(fleet), settings.lag)
        if settings.pod_monitor:
            spec = {
                "selector": {"matchLabels": owner.labels("worker")},
                "podMetricsEndpoints": [{"port": "http", "path": "/metrics", "honorLabels": True}],
            }
            yield owner.object("monitoring.coreos.com/v1", "PodMonitor", owner.name(), owner.labels(), spec=spec)

    def _job(self) -> Object:
        labels = self._owner.labels("topics")
        template = {"metadata": {"labels": labels}, "spec": self._pods.topics()}
        spec = {"backoffLimit": 6, "ttlSecondsAfterFinished": 600, "template": template}
        # A Job's pod can't be changed, so a different one gets a different name.
        return self._owner.object("batch/v1", "Job", self._owner.name("topics", digest(spec)), labels, spec=spec)

    def _replicas(self, fleet: Fleet) -> range:
        busy = math.ceil(fleet.most_busy / self._template.service.file.worker.processes)
        most = min(busy, self._settings.max_replicas or busy)
        return range(min(self._settings.replicas, most), most + 1)

    def _deployment(self, fleet: Fleet) -> Object:
        labels = self._owner.labels("worker", fleet.variants[0])
        # With KEDA, each apply would otherwise undo its scaling.
        spec: Object = {} if self._keda else {"replicas": self._replicas(fleet)[0]}
        spec |= {
            "selector": {"matchLabels": labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "progressDeadlineSeconds": 3600,
            "template": {"metadata": {"labels": labels}, "spec": self._pods.worker(fleet.variants)},
        }
        return self._owner.object("apps/v1", "Deployment", self._owner.name(fleet.variants[0]), labels, spec=spec)

    def _budget(self, deployment: Object) -> Object:
        name, labels = deployment["metadata"]["name"], deployment["metadata"]["labels"]
        # minAvailable would block a node's drain for ever at one replica, and so would a pod that is never ready.
        spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": labels}}
        return self._owner.object("policy/v1", "PodDisruptionBudget", name, labels, spec=spec)

    def notes(self) -> Iterator[str]:
        files, pods, settings = self._files, self._pods, self._settings
        if not settings.image:
            yield f"the image is {pods.image}; name yours with --image"
        keys = [f'--from-literal={name}="${name}"' for name, required in self._template.secret.items() if required]
        keys += [shlex.quote(f"--from-file={key}={os.path.relpath(path)}") for key, path in files.secret.items()]
        if keys:
            namespace = f" --namespace {settings.namespace}" if settings.namespace else ""
            yield f"the pods need a Secret: kubectl create secret generic {pods.secret}{namespace} {' '.join(keys)}"
        if others := list(files.items.values())[1:]:
            yield f"the ConfigMap also holds {_listed(others)}"
        if files.needs_volume:
            paths = _listed(path.relative_to(files.root) for path in files.on_volume)
            holding = f", holding these as {files.root} does: {paths}" if paths else ""
            yield f"the workers need the PersistentVolumeClaim {pods.data_claim}{holding}"
        if in_image := [path for path in files.absolute if not Path(path).is_relative_to(DATA)]:
            yield f"the image must hold {_listed(in_image)}"
        for where in self._template.texts:
            if _LOOPBACK_URL.match(self._template.known(where) or ""):
                yield f"{'.'.join(map(str, where))} names localhost, which in a pod is that pod"
        yield from self._notes_on_variables()
        yield from self._notes_on_kafka()

    def _notes_on_variables(self) -> Iterator[str]:
        used = {one["name"] for text in self._template.texts.values() for one in VARIABLE.finditer(text) if one["name"]}
        used.update(_OWN_VARIABLES)
        for option, names in (("--env", self._settings.env), ("--secret-env", self._settings.secret_env)):
            for name in names:
                if name not in used and not name.startswith(_LIBRARY_PREFIXES):
                    by_upper = {one.upper(): one for one in sorted(used)}
                    nearest = difflib.get_close_matches(name.upper(), by_upper, n=1)
                    hint = f'; did you mean "{by_upper[nearest[0]]}"?' if nearest else ", though your own code may"
                    yield f"{option} {name}: neither the service file nor Headrace uses it{hint}"

    def _notes_on_kafka(self) -> Iterator[str]:
        service = self._template.service
        for broker in () if self._template.variable_at(BROKERS) else service.file.kafka.brokers[:1]:
            if LOOPBACK.match(broker):
                yield f"kafka.brokers is {broker}, which in a pod is that pod"
            elif self._keda and not set(broker) & set(".["):
                yield f"KEDA looks up {broker} from its own namespace; write SERVICE.NAMESPACE.svc:PORT"
        if (sasl := service.file.kafka.sasl) and sasl.region and not self._settings.service_account:
            yield "the pods need an IAM role for MSK; name a ServiceAccount that has one with --service-account"
        if self._why_no_keda:
            yield f"KEDA is left out, because {self._why_no_keda}"
        if self._keda and not self._settings.partitions:
            for fleet in self._fleets:
                for workload, partitions in fleet.partitions.items():
                    if not workload.shadow and not workload.variants[0].partitions:
                        count = len(partitions) + len(workload.endpoint.tagged_partitions)
                        topic = workload.endpoint.topics.requests
                        yield f"scaling takes {topic} to have {count} partitions; if it differs, pass --partitions"


def _listed(paths: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, paths)))
