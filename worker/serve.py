"""A process's workers: one for the service's consumer group, and one for each shadow's."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

import structlog
from aiokafka.errors import KafkaError

from headrace.pipeline.engines.engine import DeviceFault
from headrace.pipeline.executor import Executor
from headrace.schemas.errors import HeadraceError, first_of
from headrace.schemas.service import Service
from headrace.worker.group.membership import Membership
from headrace.worker.monitoring.health import Health
from headrace.worker.monitoring.spans import open_spans
from headrace.worker.monitoring.vitals import Vitals
from headrace.worker.process.workloads import Duty

log = structlog.get_logger(__name__)


async def serve(
    service: Service, duties: Sequence[Duty], executor: Executor, health: Health, stop: asyncio.Event
) -> None:
    groups: defaultdict[str, list[Duty]] = defaultdict(list)
    for duty in duties:
        groups[duty.group(service)].append(duty)
    essential = {service.name} & groups.keys() or set(groups)
    joining = set(essential)

    def joined(group: str) -> None:
        joining.discard(group)
        if not joining and health.state == "starting":
            health.state = "serving"
            log.info("ready", service=service.name)

    async def work(group: str) -> None:
        try:
            await Membership(service, groups[group], executor, health).run(stop, lambda: joined(group))
        except Exception as error:
            if group in essential or isinstance(error, DeviceFault):
                raise
            log.error("a shadow stopped; its primary goes on", group=group, error=_describe(error))

    health.metrics.follow(service, duties, executor)
    vitals = Vitals(executor, health)
    with open_spans(service) as health.spans:
        try:
            async with asyncio.TaskGroup() as tasks:
                checks = [tasks.create_task(vitals.keep_beating()), tasks.create_task(vitals.keep_probing_gpu())]
                await asyncio.wait([tasks.create_task(work(group)) for group in groups])
                for check in checks:
                    check.cancel()
        except ExceptionGroup as errors:
            error = first_of(errors)
            health.fault = _describe(error)
            raise error from error.__cause__


def _describe(error: BaseException) -> str:
    """Any other exception's message might quote a request."""
    return str(error) if isinstance(error, HeadraceError | KafkaError) else type(error).__name__
