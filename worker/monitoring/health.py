"""Whether a worker is alive and ready, and if not, why."""

import time

import structlog

log = structlog.get_logger(__name__)

_REPEAT_S = 30


class Health:
    def __init__(self) -> None:
        #: "starting", "serving" or "draining".
        self.state = "starting"
        #: Why the worker is about to exit.
        self.fault: str | None = None
        #: What has stopped moving, for as long as it has.
        self.stuck: str | None = None
        self._pauses: dict[object, str] = {}
        self._logged: tuple[str, float] | None = None

    def pause(self, waiter: object, reason: str) -> None:
        """Until `resume`, the worker is not ready, for this reason."""
        quiet_s = 1 if waiter in self._pauses else 0
        self._pauses[waiter], now = reason, time.monotonic()
        if not self._logged or now - self._logged[1] > (_REPEAT_S if reason == self._logged[0] else quiet_s):
            self._logged = reason, now
            log.warning("paused", because=reason)

    def resume(self, waiter: object) -> None:
        if self._pauses.pop(waiter, None) and not self._pauses:
            self._logged = None
            log.info("resumed")

    @property
    def trouble(self) -> str | None:
        """What only a restart is likely to cure."""
        return self.fault or ((stuck := self.stuck) and f"stuck: {stuck}")

    @property
    def status(self) -> str:
        reasons = "; ".join(dict.fromkeys(self._pauses.copy().values()))
        return self.trouble or (f"paused: {reasons}" if reasons and self.state != "draining" else self.state)
