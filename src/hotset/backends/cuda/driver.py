"""A GPU through NVIDIA's driver API. Every call that hotset makes to the driver is here."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from hotset.backends.cuda.compiler import cubins
from hotset.backends.gpu.device import CudaError, Mapped, OutOfMemoryError, Stream
from hotset.backends.gpu.launch import Kernel, Launch
from hotset.backends.hardware import Gpu

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_MOST_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MOST_ARGUMENTS = 64
_thread = threading.local()  # its `context` is the one that was last made current
EARLY = 90  # the first capability with programmatic dependent launch: a kernel starts beside the one that it follows


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status == _SUCCESS:
        return results[0] if len(results) == 1 else results
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(
            f"The GPU ran out of memory ({function.__name__}). Close other programs, or lower --vram or --ctx."
        )
    raise CudaError(f"The GPU failed ({function.__name__}: {status.name}). Check nvidia-smi, or use --device cpu.")


def count_gpus() -> int:
    if cu.cuInit(0)[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    _call(cu.cuInit, 0)
    return int(_call(cu.cuDeviceGetCount))


def describe_gpu(index: int) -> Gpu:
    device = _call(cu.cuDeviceGet, index)
    major, minor, processors = (
        _call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = _call(cu.cuDeviceGetName, 128, device).partition(b"\0")[0].decode()
    _, address = cu.cuDeviceGetPCIBusId(32, device)  # a virtual GPU may have none
    bus = (address or b"").partition(b"\0")[0].decode().lower()
    _call(cu.cuCtxPushCurrent, _call(cu.cuDevicePrimaryCtxRetain, device))
    try:
        free, total = _call(cu.cuMemGetInfo)
    finally:
        cu.cuCtxPopCurrent()
        cu.cuDevicePrimaryCtxRelease(device)
    return Gpu(index, name, 10 * major + minor, free, total, processors, bus)


def _launch_config(stream: object, early: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.hStream = stream
    config.blockDimY = config.blockDimZ = 1
    if early:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [attribute]
        config.numAttrs = 1
    return config


def _in_own_context(cls: type["Driver"]) -> type["Driver"]:
    """Has each public method first make its GPU the thread's current one, since a thread may drive several."""

    def entering(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: "Driver", *arguments: Any, **named: Any) -> Any:
            if getattr(_thread, "context", None) is not self._context:
                cu.cuCtxSetCurrent(self._context)  # if it fails so does the method, unless that is `close`
                _thread.context = self._context
            return method(self, *arguments, **named)

        return call

    for name, method in list(vars(cls).items()):
        if not name.startswith("_"):
            setattr(cls, name, entering(method))
    return cls


@_in_own_context
class Driver:
    """The `Device` of an NVIDIA GPU. It owns what it creates, and `close` releases that in reverse order."""

    def __init__(self, gpu: Gpu) -> None:
        self._capability = gpu.capability
        self._functions: dict[Kernel, Any] = {}
        self._cells = ctypes.create_string_buffer(8 * _MOST_ARGUMENTS)  # the driver copies them at each launch
        start = ctypes.addressof(self._cells)
        self._pointers = (ctypes.c_uint64 * _MOST_ARGUMENTS)(*range(start, start + len(self._cells), 8))
        self._allocations: set[int] = set()
        self._pinned: dict[int, NDArray[np.uint8]] = {}  # kept, or other memory could come to lie at their addresses
        device = _call(cu.cuDeviceGet, gpu.index)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, device)
        self._releases: list[tuple[Callable[..., Any], object]] = [(cu.cuDevicePrimaryCtxRelease, device)]
        _call(cu.cuCtxSetCurrent, self._context)
        _thread.context = self._context
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._streams = [self._own(_call(cu.cuStreamCreate, flags), cu.cuStreamDestroy) for _ in Stream]
        self._compute = self._streams[Stream.COMPUTE]
        self._configs = [_launch_config(self._compute, early) for early in (False, True)]
        self._beside = _launch_config(self._streams[Stream.PULL], early=False)

    def allocate(self, size: int) -> int:
        address = int(_call(cu.cuMemAlloc, size))
        self._allocations.add(address)
        _call(cu.cuMemsetD8Async, address, 0, size, self._compute)
        _call(cu.cuStreamSynchronize, self._compute)
        return address

    def free(self, address: int) -> None:
        self._allocations.remove(address)
        _call(cu.cuMemFree, address)

    def allocate_mapped(self, size: int) -> Mapped:
        address = self._own(int(_call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_DEVICEMAP)), cu.cuMemFreeHost)
        array = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        array[:] = 0
        return self._mapped(array)

    def pin(self, array: NDArray[np.uint8]) -> Mapped:
        _call(cu.cuMemHostRegister, array.ctypes.data, array.nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        self._pinned[self._own(array.ctypes.data, cu.cuMemHostUnregister)] = array
        return self._mapped(array)

    def unpin(self, array: NDArray[np.uint8]) -> None:
        self._releases.remove((cu.cuMemHostUnregister, array.ctypes.data))
        _call(cu.cuMemHostUnregister, array.ctypes.data)
        del self._pinned[array.ctypes.data]

    def upload(self, target: int, source: NDArray[Any], stream: Stream = Stream.COMPUTE) -> None:
        _call(cu.cuMemcpyHtoDAsync, target, source.ctypes.data, source.nbytes, self._streams[stream])

    def download(self, target: NDArray[Any], source: int, stream: Stream = Stream.COMPUTE) -> None:
        _call(cu.cuMemcpyDtoHAsync, target.ctypes.data, source, target.nbytes, self._streams[stream])
        _call(cu.cuStreamSynchronize, self._streams[stream])

    def load(self, kernels: Iterable[Kernel]) -> None:
        if not (missing := {kernel for kernel in kernels if kernel not in self._functions}):
            return
        for kernel, image in cubins(missing, self._capability).items():
            module = self._own(_call(cu.cuModuleLoadData, image), cu.cuModuleUnload)
            self._functions[kernel] = _call(cu.cuModuleGetFunction, module, kernel.name.encode())
            _call(cu.cuFuncLoad, self._functions[kernel])
            if kernel.shared_bytes:
                _call(cu.cuFuncSetAttribute, self._functions[kernel], _MOST_SHARED, kernel.shared_bytes)

    prepare = load

    def launch(self, launch: Launch, early: bool = False) -> None:
        """Queue a kernel. An `early` one may start before the last has ended, and waits for it in `await_turn`."""
        self._launch(launch, self._configs[early])

    def launch_beside(self, launch: Launch) -> None:
        self._launch(launch, self._beside)

    def capture(self, launches: Sequence[Launch]) -> object:
        _call(cu.cuStreamBeginCapture, self._compute, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for launch in launches:
                self.launch(launch, early=self._capability >= EARLY)
        finally:
            graph = _call(cu.cuStreamEndCapture, self._compute)
        try:
            return self._own(_call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)
        finally:
            cu.cuGraphDestroy(graph)

    def replay(self, graph: object) -> None:
        _call(cu.cuGraphLaunch, graph, self._compute)

    def event(self) -> object:
        return self._own(_call(cu.cuEventCreate, 0), cu.cuEventDestroy)

    def record(self, event: object, stream: Stream = Stream.COMPUTE) -> None:
        _call(cu.cuEventRecord, event, self._streams[stream])

    def order_after(self, event: object, stream: Stream = Stream.COMPUTE) -> None:
        _call(cu.cuStreamWaitEvent, self._streams[stream], event, 0)

    def await_event(self, event: object) -> None:
        _call(cu.cuEventSynchronize, event)

    def has_reached(self, event: object) -> bool:
        return bool(cu.cuEventQuery(event)[0] != _NOT_READY)  # any failure is reported again by `await_event`

    def seconds_between(self, first: object, second: object) -> float:
        return float(_call(cu.cuEventElapsedTime, first, second)) / 1000

    def flush(self) -> None:
        for stream in self._streams:
            cu.cuStreamQuery(stream)  # its answer does not matter: any failure is reported again by the next wait

    def finish(self) -> None:
        for stream in self._streams:
            _call(cu.cuStreamSynchronize, stream)

    def close(self) -> None:
        """Release everything. Errors are passed over, since after a failed kernel every call gives one."""
        while self._streams:
            cu.cuStreamSynchronize(self._streams.pop())
        while self._allocations:
            cu.cuMemFree(self._allocations.pop())
        while self._releases:
            release, handle = self._releases.pop()
            release(handle)
        self._pinned.clear()

    def _launch(self, launch: Launch, config: Any) -> None:
        launch.kernel.signature.cells.pack_into(self._cells, 0, *launch.arguments)
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid3
        config.blockDimX = launch.threads
        config.sharedMemBytes = launch.kernel.shared_bytes
        _call(cu.cuLaunchKernelEx, config, self._functions[launch.kernel], ctypes.addressof(self._pointers), 0)

    def _own(self, handle: Any, release: Callable[..., Any]) -> Any:
        self._releases.append((release, handle))
        return handle

    def _mapped(self, array: NDArray[np.uint8]) -> Mapped:
        return Mapped(array, int(_call(cu.cuMemHostGetDevicePointer, array.ctypes.data, 0)))
