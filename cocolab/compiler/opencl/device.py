"""The OpenCL device: which one is used, what it can do, and its programs."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from cocolab.compiler.opencl.launch import Image, Launch, Local, Table
from cocolab.compiler.opencl.precision import Numbers
from cocolab.errors import Error
from cocolab.runtime.system import after_fork
from cocolab.support.files import cache_folder

CHOICE = "COCOLAB_OPENCL_DEVICE"
KEPT_PROGRAMS = 256
USUAL_GROUP = 64  # work-items: a wave of an Adreno, and a few warps of a Mali
_OUT_OF_MEMORY = (-4, -5, -6, -61)  # OpenCL's codes for allocations, resources, hosts and sizes

_inherited = False  # whether this process was forked from one that had loaded OpenCL


class DeviceError(Error):
    """OpenCL is missing, or its device cannot do what was asked."""


class Device:
    def __init__(self, cl: Any, handle: Any) -> None:
        self.cl, self._handle = cl, handle
        self.name = _name_of(handle)
        self.driver = handle.driver_version.strip()
        self.kind = _kind_of(cl, handle)
        self.computes_halves = "cl_khr_fp16" in handle.extensions.split()
        self.memory_bytes, self.buffer_bytes = handle.global_mem_size, handle.max_mem_alloc_size
        self.constant_bytes = handle.max_constant_buffer_size
        self.local_bytes = handle.local_mem_size
        self.image_size = handle.image_max_buffer_size if handle.image_support else 0
        self.group_size, self.group_sides = handle.max_work_group_size, handle.max_work_item_sizes
        self._program = lru_cache(KEPT_PROGRAMS)(self._build)
        with self.reporting():
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context)

    def __str__(self) -> str:
        return f"{self.name}, which is {'an' if self.kind == 'accelerator' else 'a'} {self.kind}"

    def numbers(self, precision: str) -> Numbers:
        if precision == "float32":
            return Numbers()
        return Numbers("half", "half" if self.computes_halves else "float")

    def kernel(self, launch: Launch) -> Any:
        """Make a new kernel object for the launch, since one holds its arguments."""
        return self.cl.Kernel(self._program(launch.source), launch.name)

    def image_format(self, numbers: Numbers) -> Any:
        kinds = self.cl.channel_type
        kind = kinds.HALF_FLOAT if numbers.stored == "half" else kinds.FLOAT
        return self.cl.ImageFormat(self.cl.channel_order.R, kind)

    def takes(self, launch: Launch) -> bool:
        """Whether the launch is within this device's limits."""
        for argument in launch.arguments.values():
            match argument:
                case Table(array, "constant") if array.nbytes > self.constant_bytes:
                    return False
                case Local() if launch.local_bytes(argument) > self._spare_local_bytes(launch):
                    return False
                case Image(buffer) if not self._has_image(buffer.size, launch.numbers):
                    return False
        group = self.group_of(launch)
        fits = all(side <= most for side, most in zip(group, self.group_sides, strict=False))
        return fits and math.prod(group) <= self._most_items(launch)

    def group_of(self, launch: Launch) -> tuple[int, ...]:
        """The launch's work-group, or else one that is as long on the first axes as the work."""
        if launch.group:
            return launch.group
        room, group = min(USUAL_GROUP, power_of_two_from(self._most_items(launch) + 1) // 2), []
        for items, most in zip(launch.items, self.group_sides, strict=False):
            group.append(min(power_of_two_from(items), most, room))
            room //= group[-1]
        return tuple(group)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the driver's failures into cocolab's errors. All use of the device goes inside."""
        _refuse_after_fork()
        try:
            yield
        except self.cl.Error as error:
            if getattr(error, "code", None) in _OUT_OF_MEMORY:
                raise self.out_of_memory(str(error)) from error
            raise DeviceError(f"OpenCL failed on {self.name}: {error}") from error

    def out_of_memory(self, detail: str) -> DeviceError:
        return DeviceError(
            f"{self.name} has too little memory: {detail}. Give a smaller input, or try "
            "precision='float16'."
        )

    def _most_items(self, launch: Launch) -> int:
        """The size of the kernel's largest work-group.

        A kernel that needs many registers may have fewer than the device allows.
        """
        return min(self.group_size, self._asked(launch, "WORK_GROUP_SIZE"))

    def _spare_local_bytes(self, launch: Launch) -> int:
        """The local memory that the kernel may use. A driver may keep some for itself."""
        return self.local_bytes - self._asked(launch, "LOCAL_MEM_SIZE")

    def _asked(self, launch: Launch, question: str) -> int:
        code = getattr(self.cl.kernel_work_group_info, question)
        with self.reporting():
            return self.kernel(launch).get_work_group_info(code, self._handle)

    def _has_image(self, size: int, numbers: Numbers) -> bool:
        if self.kind == "CPU" and numbers.stored == "half":
            return False  # PoCL 3 offers such images and misreads them, and no CPU gains by one
        use = self.cl.mem_flags.READ_ONLY, self.cl.mem_object_type.IMAGE1D_BUFFER
        return size <= self.image_size and (
            self.image_format(numbers) in self.cl.get_supported_image_formats(self.context, *use)
        )

    def _build(self, source: str) -> Any:
        # OpenCL C 1.2 is every driver's default. Asking for it makes PoCL 7 forget its images.
        options, folder = ["-w"], str(cache_folder("opencl"))
        try:
            return self.cl.Program(self.context, source).build(options, cache_dir=folder)
        except self.cl.Error as error:
            raise DeviceError(
                f"The driver of {self.name} cannot build a kernel. Choose another device with "
                f"{CHOICE}, or use target='host'. It says: {error}"
            ) from error


def chosen_device() -> Device:
    """The device that the environment names, or else the first GPU, or else the first."""
    _refuse_after_fork()
    cl = _pyopencl()
    handles = _handles(cl)
    names = list(map(_name_of, handles))
    if not (wanted := os.environ.get(CHOICE, "").strip()):
        return _opened(cl, min(handles, key=lambda handle: _kind_of(cl, handle) != "GPU"))
    for number, (name, handle) in enumerate(zip(names, handles, strict=True)):
        words = f"{name} {_kind_of(cl, handle)}".lower()
        is_a_number = wanted.isdigit() and len(wanted) <= 2  # a longer one is a model's, as in 640
        if wanted == str(number) if is_a_number else wanted.lower() in words:
            return _opened(cl, handle)
    listed = "; ".join(f"{number}: {name}" for number, name in enumerate(names))
    raise DeviceError(
        f"{CHOICE}={wanted!r} names no OpenCL device. Give a number or a part of a name: {listed}."
    )


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


_opened = cache(Device)


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError(
            f"target='opencl' needs pyopencl ({error}). Run: pip install 'cocolab[opencl]'"
        ) from error
    return pyopencl


def _handles(cl: Any) -> list[Any]:
    def listed(ask: Any) -> list[Any]:
        try:
            return ask()
        except cl.Error:  # OpenCL's way to say that there is none
            return []

    handles = [each for found in listed(cl.get_platforms) for each in listed(found.get_devices)]
    if not handles:
        raise DeviceError(
            "OpenCL finds no device. Install your GPU's OpenCL driver, or PoCL, which runs on the "
            "CPU: `apt install pocl-opencl-icd` or `conda install pocl`."
        )
    return handles


def _name_of(handle: Any) -> str:
    return f"{handle.name.strip()} ({handle.platform.name.strip()})"


def _kind_of(cl: Any, handle: Any) -> str:
    kinds = {"CPU": cl.device_type.CPU, "GPU": cl.device_type.GPU}
    return next((name for name, bit in kinds.items() if handle.type & bit), "accelerator")


def _note_the_fork() -> None:
    global _inherited
    _inherited = "pyopencl" in sys.modules


def _refuse_after_fork() -> None:
    """Refuse to use OpenCL in a forked process.

    A driver's threads do not survive a fork, and the child would wait for them for ever.
    """
    if _inherited:
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after it was loaded. Start "
            "workers with multiprocessing's 'spawn' method, or use target='host' in them."
        )


after_fork(_note_the_fork)
