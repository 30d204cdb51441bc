"""`pycuda.driver`, simulated."""

import threading

import numpy as np

from tests.simulation.machine import Allocation, Error, Machine, Queue, Work


class event_flags:
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


def init():
    if not Machine.current.devices:
        raise Error("cuInit failed: no CUDA-capable device is detected")


class Device:
    def __init__(self, number):
        Machine.current.counts[f"device {number}"] += 1

    @staticmethod
    def count():
        return Machine.current.devices

    def name(self):
        return "Simulated GPU"

    def compute_capability(self):
        return 8, 9

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        with Machine.current.lock:
            Machine.current.pushed[threading.get_ident()] += 1

    @staticmethod
    def pop():
        with Machine.current.lock:
            if not Machine.current.pushed[threading.get_ident()]:
                Machine.current.violate("a pop with no push")
            Machine.current.pushed[threading.get_ident()] -= 1


class Stream:
    def __init__(self, flags=0):
        self._machine = machine = Machine.current
        machine.enter("Stream")
        if flags != 1:
            machine.violate("a stream that synchronises with the default stream")
        with machine.lock:
            self._queue = Queue(next(machine.handles))
            machine.queues[self._queue.handle] = self._queue
        machine.objects.add(self)

    def __del__(self):
        if queue := getattr(self, "_queue", None):
            self._machine.require_waited_for((queue, queue.clock[queue]), "a stream is dropped with work on it")

    @property
    def handle(self):
        return self._queue.handle

    def synchronize(self):
        if not self._machine.skips_wait():
            self._machine.enter("host wait")
            self._machine.wait((self._queue, self._queue.clock[self._queue]), self._queue.clock)

    def wait_for_event(self, event):
        if not self._machine.skips_wait():
            self._machine.enter("wait_for_event")
            if event._place is None:
                self._machine.violate("a wait for an event that was never recorded")
            self._queue.clock |= event._clock

            def catch_up(queue=self._queue, when=event._when):
                queue.now_ms = max(queue.now_ms, when[0])

            self._machine.submit(self.handle, Work(catch_up, after=event._place))


class Event:
    def __init__(self, flags=0):
        self._machine = Machine.current
        self._machine.enter("Event")
        self._flags, self._place = flags, None
        self._machine.objects.add(self)

    def record(self, stream):
        self._machine.enter("record")
        self._when = when = []
        queue = stream._queue
        self._place = self._machine.submit(stream.handle, Work(lambda: when.append(queue.now_ms), took_ms=0))
        self._clock = queue.clock.copy()

    def synchronize(self):
        if not self._machine.skips_wait():
            self._machine.enter("host wait")
            self._machine.wait(self._place, self._clock)

    def time_since(self, event):
        self._machine.enter("time_since")
        if (self._flags | event._flags) & event_flags.DISABLE_TIMING or not (self._when and event._when):
            self._machine.violate("the time of an event that is unfinished or has no timing")
        return self._when[0] - event._when[0]


class DeviceAllocation:
    def __init__(self, address):
        self._address = address

    def __int__(self):
        return self._address

    def free(self):
        machine = Machine.current
        with machine.lock:
            for (_, _, queue, _), tick in machine.allocations.pop(self._address).accesses.items():
                machine.require_waited_for((queue, tick), "memory is freed while work on it is queued")
        machine.enter("free")


def mem_get_info():
    machine = Machine.current
    machine.enter("mem_get_info")
    return machine.memory - sum(len(one.memory) for one in machine.allocations.values()), machine.memory


def mem_alloc(size):
    machine = Machine.current
    machine.enter("mem_alloc")
    if size > mem_get_info()[0]:
        raise Error("cuMemAlloc failed: out of memory")
    with machine.lock:
        address = next(machine.handles)
        machine.allocations[address] = Allocation(machine.garbage(size))
    return DeviceAllocation(address)


def pagelocked_empty(shape, dtype):
    machine = Machine.current
    machine.enter("pagelocked_empty")
    memory = machine.garbage(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    machine.page_locked[memory.ctypes.data] = memory
    return memory.view(dtype).reshape(shape)


def _host_bytes(array, call):
    """Like the driver, this holds only the address, and no reference to the buffer."""
    machine, address, size = Machine.current, array.ctypes.data, array.nbytes
    machine.enter(call)
    machine.counts[f"{call} bytes"] += size
    if not array.flags.c_contiguous:
        machine.violate("an async copy of an array that is not contiguous")

    def find(rule):
        for base, memory in list(machine.page_locked.items()):
            if base <= address and address + size <= base + len(memory):
                return memory[address - base : address - base + size]
        return machine.violate(rule)

    find("an async copy with pageable memory")
    return lambda: find("a page-locked buffer is freed before its copy")


def memcpy_htod_async(dest, src, stream):
    machine, host, size = Machine.current, _host_bytes(src, "upload"), src.nbytes
    queued = host().copy()

    def copy():
        if not np.array_equal(host(), queued):
            machine.violate("a page-locked buffer is reused before its copy")
        machine.view(dest, size)[:] = queued

    machine.submit(stream.handle, Work(copy, writes=[(dest, size)]))


def memcpy_dtoh_async(dest, src, stream):
    machine, host, size = Machine.current, _host_bytes(dest, "download"), dest.nbytes
    host()[:] = machine.garbage(size)
    machine.submit(stream.handle, Work(lambda: np.copyto(host(), machine.view(src, size)), reads=[(src, size)]))


def memset_d8_async(dest, data, size, stream):
    machine = Machine.current
    machine.enter("memset")
    machine.submit(stream.handle, Work(lambda: machine.view(dest, size).fill(data), writes=[(dest, size)]))
