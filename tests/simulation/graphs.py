"""The graph calls of `cuda.bindings.driver`, simulated. They return a status and never raise."""

from enum import IntEnum

from tests.simulation.machine import Error, Machine


class CUresult(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


class CUstreamCaptureMode(IntEnum):
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


class CUstream(int):
    pass


def _keep(work):
    handle = next(Machine.current.handles)
    Machine.current.graphs[handle] = work
    return CUresult.CUDA_SUCCESS, handle


def cuStreamBeginCapture(hStream, mode):
    Machine.current.enter("capture")
    Machine.current.queues[hStream].capture = []
    return (CUresult.CUDA_SUCCESS,)


def cuStreamEndCapture(hStream):
    queue = Machine.current.queues[hStream]
    work, queue.capture = queue.capture, None
    return _keep(work) if Machine.current.can_capture else (CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None)


def cuGraphInstantiate(hGraph, flags):
    Machine.current.enter("cuGraphInstantiate")
    return _keep(Machine.current.graphs[hGraph])


def cuGraphLaunch(hGraphExec, hStream):
    try:
        Machine.current.enter("graph launch")
    except Error:
        return (CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
    for work in Machine.current.graphs[hGraphExec]:
        Machine.current.submit(hStream, work)
    return (CUresult.CUDA_SUCCESS,)


def cuGraphDestroy(hGraph):
    del Machine.current.graphs[hGraph]
    return (CUresult.CUDA_SUCCESS,)


def cuGraphExecDestroy(hGraphExec):
    return cuGraphDestroy(hGraphExec)
