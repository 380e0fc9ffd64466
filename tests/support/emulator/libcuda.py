"""Stands in for NVIDIA's library, with two emulated GPUs, so that driver.py and the real cuda-bindings run above it.

    python -m support.emulator.libcuda -m pytest -m gpu ...
    python -m support.emulator.libcuda benchmarks/SCRIPT.py ...

A call fails if it breaks a rule of NVIDIA's: a handle of a context that is not current, a wait while a stream is
captured, a launch past the limits. It cannot be unloaded, so it needs a process of its own.
"""

# ruff: noqa: N802, N815

import ctypes
import os
import runpy
import struct
import sys
import threading
import traceback
from ctypes import c_float, c_int, c_uint64
from functools import partial
from inspect import signature
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hotset.backends.gpu.launch import Launch
from support import emulator

ATTRIBUTES = {75: 9, 76: 0, 16: 1}  # capability 9.0, whose kernels start early, and one multiprocessor
INVALID_VALUE, NOT_READY = 1, 600
# Every parameter is an integer or a pointer. A 32-bit one is annotated, since the rest of its register is junk.
_Function = ctypes.CFUNCTYPE(c_int, *[c_uint64] * 6)
_thread = threading.local()


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def _contexts():
    """The thread's stack of GPUs, by their indices. The last is current."""
    return vars(_thread).setdefault("contexts", [None])


class Library:
    """Each method is the driver's function of its name, and each stream is an emulated device's."""

    def __init__(self):
        self.kernels = []  # a cubin is an index of this
        self._devices = [emulator.EmulatedDevice(), emulator.EmulatedDevice()]
        self._objects = {}  # by handle: its GPU and what it stands for
        self._handles = count(1)

    def _device(self, *, waits=False):
        assert _contexts()[-1] is not None, "no context is current"
        assert not (waits and getattr(_thread, "captured", None) is not None), "a stream is being captured"
        return self._devices[_contexts()[-1]]

    def _make(self, result, thing):
        _put(result, handle := next(self._handles))
        self._objects[handle] = self._device(), thing

    def _own(self, handle):
        device, thing = self._objects[handle]
        assert device is self._device(), "a handle of another GPU"
        return thing

    def _destroy(self, handle):
        self._own(handle)
        del self._objects[handle]

    def _replay(self, graph, stream):
        self._device(waits=True).replay(graph, self._own(stream))
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self.cuStreamSynchronize(stream)

    cuStreamDestroy = cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuInit(self, flags: c_int):
        assert flags == 0

    def cuDeviceGetCount(self, result):
        _put(result, len(self._devices), c_int)

    def cuDeviceGet(self, result, index: c_int):
        _put(result, index, c_int)

    def cuDeviceGetAttribute(self, result, attribute: c_int):
        _put(result, ATTRIBUTES[attribute], c_int)

    def cuDeviceGetName(self, result):
        ctypes.memmove(result, b"a stand-in\0", 11)

    def cuDeviceGetPCIBusId(self):
        return INVALID_VALUE

    def cuDevicePrimaryCtxRetain(self, result, index: c_int):
        _put(result, index + 1)

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxSetCurrent(self, context):
        _contexts()[-1] = context - 1

    def cuCtxPushCurrent(self, context):
        _contexts().append(context - 1)

    def cuCtxPopCurrent(self):
        _contexts().pop()

    def cuMemGetInfo(self, free, total):
        _put(free, (8 - 2 * _contexts()[-1] << 30) - sum(map(len, self._device().allocations.values())))
        _put(total, 8 << 30)

    def cuMemAlloc(self, result, size):
        _put(result, self._device(waits=True).allocate(size))

    def cuMemFree(self, address):
        self._device(waits=True).free(address)

    def cuMemHostAlloc(self, result, size):
        _put(result, self._device(waits=True).allocate_mapped(size).address)

    def cuMemHostRegister(self, address, size):
        self._device(waits=True).pin(_bytes_at(address, size))

    def cuMemHostUnregister(self, address):
        device = self._device(waits=True)
        device.unpin(next(array for array in device._pinned if array.ctypes.data == address))

    cuMemFreeHost = cuMemHostUnregister

    def cuMemHostGetDevicePointer(self, result, address):
        assert any(array.ctypes.data == address for array in self._device()._pinned)
        _put(result, address)

    def cuMemsetD8Async(self, address, value: c_int, size):
        self._device()._check(address, size)
        assert value & 255 == 0  # as all new memory is

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._device(waits=True).upload(target, _bytes_at(source, size), self._own(stream))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._device(waits=True).download(_bytes_at(target, size), source, self._own(stream))

    def cuStreamCreate(self, result):
        self._make(result, self._device().add_stream())

    def cuStreamQuery(self, stream):
        self._device(waits=True)
        self._own(stream)
        return NOT_READY

    def cuStreamSynchronize(self, stream):
        self._device(waits=True)._queue(self._own(stream), int).result()

    def cuStreamWaitEvent(self, stream, event):
        self._device().order_after(self._own(event), self._own(stream))

    def cuEventCreate(self, result):
        self._make(result, self._device().event())

    def cuEventRecord(self, event, stream):
        self._device().record(self._own(event), self._own(stream))

    def cuEventQuery(self, event):
        return 0 if self._device(waits=True).has_reached(self._own(event)) else NOT_READY

    def cuEventSynchronize(self, event):
        self._device(waits=True).await_event(self._own(event))

    def cuEventElapsedTime(self, result, first, second):
        events = self._own(first), self._own(second)
        assert all(event.reached.done() for event in events), "an event that has not been reached"
        _put(result, 1000 * self._device().seconds_between(*events), c_float)

    def cuModuleLoadData(self, result, image):
        kernel = self.kernels[int(ctypes.string_at(image))]
        self._device(waits=True).load([kernel])
        self._make(result, SimpleNamespace(kernel=kernel, loaded=False, most_shared=48 << 10))

    def cuModuleGetFunction(self, result, module, name):
        assert self._own(module).kernel.name.encode() == ctypes.string_at(name)
        _put(result, module)

    def cuFuncLoad(self, function):
        self._own(function).loaded = True

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        assert attribute == 8  # the most dynamic shared memory
        assert value <= 99 << 10  # the least that any capability from 8.0 on allows
        self._own(function).most_shared = value

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        *grid, threads, y, z, shared, stream, _, attributes = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        function = self._own(handle)
        kernel = function.kernel
        assert function.loaded, "loading it now would wait for the kernels that run"
        assert (y, z, extra) == (1, 1, 0)
        assert kernel.shared_bytes <= shared <= function.most_shared
        pointers = (c_uint64 * len(kernel.signature.parameters)).from_address(parameters)
        cells = b"".join(ctypes.string_at(pointer, 8) for pointer in pointers)
        launch = Launch(kernel, tuple(grid), threads, kernel.signature.cells.unpack(cells))
        if getattr(_thread, "captured", None) is not None:
            _thread.captured.append(launch)
            return
        assert not attributes, "only a graph's kernels are written to start early"
        self._replay(self._device().capture([launch]), stream)

    def cuStreamBeginCapture(self, stream):
        self._own(stream)
        _thread.captured = []

    def cuStreamEndCapture(self, stream, result):
        launches, _thread.captured = _thread.captured, None
        self._make(result, self._device().capture(launches))

    def cuGraphInstantiateWithFlags(self, result, graph):
        self._make(result, self._own(graph))

    def cuGraphLaunch(self, graph, stream):
        self._replay(self._own(graph), stream)


def _answer(method, kinds, *registers):
    try:
        return method(*(c_int(one).value if kind is c_int else one for kind, one in zip(kinds, registers))) or 0  # noqa: B905
    except Exception:
        traceback.print_exc()
        return INVALID_VALUE


def install():
    """Loads the stand-in. Its driver is the oldest that the installed cuda-bindings may be used with."""
    from cuda import bindings

    from hotset.backends.cuda import driver, gpus

    library = Library()
    shim = ctypes.CDLL(emulator.build_library("libcuda", "-Wl,-soname,libcuda.so.1", emulator.HERE / "libcuda.cpp"))
    oldest = gpus.OLDEST_DRIVER if bindings.__version__.startswith("12.") else gpus.CUDA_13
    c_int.in_dll(shim, "driver_version").value = oldest

    def find(name, version):
        method = getattr(library, name.decode(), None)
        if not method or version > oldest:
            return None
        kinds = [parameter.annotation for parameter in signature(method).parameters.values()]
        _kept.append(_Function(partial(_answer, method, kinds)))
        return ctypes.cast(_kept[-1], ctypes.c_void_p).value

    def cubins(kernels, capability):
        library.kernels += kernels
        return {kernel: b"%d\0" % library.kernels.index(kernel) for kernel in kernels}

    _kept.append(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, c_int)(find))
    ctypes.c_void_p.in_dll(shim, "find").value = ctypes.cast(_kept[-1], ctypes.c_void_p).value
    driver.cubins = cubins
    driver.Driver.prepare = emulator.EmulatedDevice.prepare


_kept = []  # the callbacks, which native code holds only by address

if __name__ == "__main__":
    install()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
