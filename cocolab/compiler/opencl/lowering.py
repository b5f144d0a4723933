"""The state of the walk that OpenCL's lowerers share."""

from dataclasses import dataclass, field

from cocolab.compiler.lowering import Lowering
from cocolab.compiler.opencl.device import Device
from cocolab.compiler.opencl.program import DeviceProgram
from cocolab.compiler.opencl.tasks import Task
from cocolab.graph import Node


@dataclass
class DeviceLowering(Lowering[DeviceProgram]):
    """A lowering to launches. Its layers stay tasks, which still need schedules."""

    device: Device
    convolutions: list[Task] = field(default_factory=list)

    def precision_of(self, node: Node) -> str:
        return self.flags.precision
