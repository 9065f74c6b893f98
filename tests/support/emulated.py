"""Drives the CUDA emulator, in the part of a framework whose arrays are the host's memory."""

import contextlib
import ctypes
import functools
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from stepkit import _core

KERNELS = "sqnorm norm clip scale clamp lerp copy gather scatter move_bucket exchange update_adamw"
DEVICES = (0, 1)


class EmulatorError(RuntimeError):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(_core.__file__)
    loaded.stepkit_emulator_journal.restype = ctypes.c_char_p
    loaded.stepkit_emulator_limit_pinning.restype = ctypes.c_size_t
    return loaded


def call(name, stream, *numbers, device=0):
    function = getattr(library(), f"stepkit_emulator_{name}")
    function.restype = ctypes.c_char_p
    if error := function(device, *map(ctypes.c_size_t, (stream, *numbers))):
        raise EmulatorError(error.decode())


def journal():
    """The calls since it was last asked, each as "what device streams"."""
    return library().stepkit_emulator_journal().decode().splitlines()


def limit_pinning(nbytes):
    """Returns how many bytes are pinned."""
    return library().stepkit_emulator_limit_pinning(ctypes.c_size_t(nbytes))


def blocks_run():
    """See emulator/work.cpp."""
    library().stepkit_emulator_blocks_run.restype = ctypes.c_uint64
    return library().stepkit_emulator_blocks_run()


def finish_all():
    for device in DEVICES:
        call("finish_device", 0, device=device)


@contextlib.contextmanager
def capturing(stream):
    """Gives a function that replays the graph, once the block has ended."""
    graph = ctypes.c_size_t()
    call("begin_capture", stream)
    try:
        yield lambda: call("replay", stream, graph.value)
    finally:
        call("end_capture", stream, ctypes.addressof(graph))


class Gpu:
    """Kernels are queued. The framework's own work is the host's, and can start as soon as a call of stepkit
    has returned, so that is when the current stream is run. No other stream is, unless it is waited for.
    """

    def __init__(self, monkeypatch):
        self.stream = 70  # device d's current one is this plus d
        self._is_held = False
        self._in_flight = []
        self._this_call = threading.local()
        for name in KERNELS.split():
            monkeypatch.setattr(_core, name, functools.partial(self._call, getattr(_core, name)))

    def keep(self, array):
        """A GPU's allocator would hand its memory out again only behind the kernels that use it."""
        getattr(self._this_call, "arrays", self._in_flight).append(array)
        return array

    def _call(self, kernel, *arguments, **keywords):
        self._this_call.arrays = arrays = []
        try:
            return kernel(*arguments, **keywords)
        finally:
            del self._this_call.arrays
            self._in_flight.extend(arrays) if self._is_held else self.catch_up()

    def catch_up(self):
        for device in DEVICES:
            call("finish", self.stream + device, device=device)

    @contextlib.contextmanager
    def held(self):
        """In this block the GPU falls behind the host: it does only what something waits for."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            finish_all()


def cupy():
    """As much of CuPy as a Pool uses. Copies stand for kernels, and its allocator follows streams."""
    current, spare, everything = threading.local(), {}, []

    class Stream:
        def __init__(self, ptr):
            self.ptr = ptr

        def __enter__(self):
            current.stream = self

        def __exit__(self, *_):
            del current.stream

        def synchronize(self):
            call("finish", self.ptr)

    def stream_now(_device=0):
        return getattr(current, "stream", Stream(0))

    class Memory:
        def __init__(self, nbytes):
            shelf = spare.setdefault((stream_now().ptr, nbytes), [])
            if not shelf:
                everything.append(np.full(nbytes, 0xFF, "uint8"))
                shelf.append(everything[-1].ctypes.data)
            self.ptr = shelf.pop()
            weakref.finalize(self, shelf.append, self.ptr)

    class Array:
        def __init__(self, shape, dtype, data=None):
            self.shape, self.dtype = np.empty(shape, "V0").shape, np.dtype(dtype)
            self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
            self.data = data or Memory(self.nbytes)

        def set(self, host):
            everything.append(np.array(host, order="C"))
            call("copy", stream_now().ptr, self.data.ptr, everything[-1].ctypes.data, self.nbytes)

        def copy(self):
            copyto(result := Array(self.shape, self.dtype), self)
            return result

        def get(self):
            host = np.empty(self.shape, self.dtype)
            call("copy", stream_now().ptr, host.ctypes.data, self.data.ptr, self.nbytes)
            call("finish", stream_now().ptr)
            return host

    def copyto(target, source):
        call("copy", stream_now().ptr, target.data.ptr, source.data.ptr, source.nbytes)

    cuda = SimpleNamespace(Stream=Stream, get_current_stream=stream_now, Device=contextlib.nullcontext)
    cuda.UnownedMemory = lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner)
    cuda.MemoryPointer = lambda memory, offset: SimpleNamespace(ptr=memory.ptr + offset, mem=memory)
    return SimpleNamespace(cuda=cuda, ndarray=Array, empty=Array, copyto=copyto)
