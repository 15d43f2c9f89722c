"""Compiles for sm_80 with no GPU, and reads the machine code with the tools in Triton's package."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch
import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from benchmarks.machine_code.pairs import Pair
from tilewright import Kernel

# Of one multiprocessor of an A100.
WARPS, BLOCKS, REGISTERS, SHARED_BYTES = 64, 32, 65536, 164 << 10

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?!NOP)(\S.*?) *;")


@dataclass
class MachineCode:
    registers: int
    stack_bytes: int  # where registers are spilled
    shared_bytes: int
    threads: int
    instructions: dict[int, str]  # by address

    @property
    def occupancy(self) -> float:
        """The share of a multiprocessor's warps that can be resident."""
        warps = self.threads // 32
        by_registers = REGISTERS // (triton.cdiv(self.registers, 8) * 8 * self.threads)
        by_memory = SHARED_BYTES // (self.shared_bytes + 1024)  # the driver keeps 1 KiB a block
        return min(BLOCKS, WARPS // warps, by_registers, by_memory) * warps / WARPS

    def main_loop(self) -> list[str]:
        """The shortest loop that has an `mma`."""
        loops = [
            [text for at, text in self.instructions.items() if int(target, 16) <= at <= end]
            for end, branch in self.instructions.items()
            for target in re.findall(r"BRA.* (0x\w+)", branch)
        ]
        return min((loop for loop in loops if "HMMA" in str(loop)), key=len)

    def instructions_per_mma(self) -> float:
        loop = self.main_loop()
        return len(loop) / sum("HMMA" in text for text in loop)


def _read(cubin: bytes, shared_bytes: int, threads: int) -> MachineCode:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    instructions = {int(at, 16): each for at, each in _INSTRUCTION.findall(text)}
    return MachineCode(int(registers), int(stack), shared_bytes, threads, instructions)


def of_source(source: str) -> MachineCode:
    """Of a kernel of ours that is one launch."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [b"--gpu-architecture=sm_80", b"--std=c++17", b"--device-as-default-execution-space"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    ((shared_bytes, threads),) = re.findall(
        r"^// (\d+) bytes of shared.*\nSTAGE\((\d+)", source, re.M
    )
    return _read(bytes(cubin), int(shared_bytes), int(threads))


def ours(pair: Pair) -> MachineCode:
    return of_source(Kernel.source(pair.ours, *pair.arguments, *pair.constants, target="cuda"))


def theirs(pair: Pair) -> MachineCode:
    """Specialised as a launch would do it: on ones, and on multiples of 16."""
    kernel, signature, constants, aligned = pair.peer.kernel, {}, {}, {}
    for parameter, value in zip(
        kernel.params, [*pair.arguments, *pair.peer.arguments], strict=True
    ):
        is_tensor = isinstance(value, torch.Tensor)
        if parameter.is_constexpr or (not is_tensor and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if is_tensor or value % 16 == 0:
            aligned[parameter.num,] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        GPUTarget("cuda", 80, 32),
        {"num_warps": pair.peer.warps},
    )
    return _read(compiled.asm["cubin"], compiled.metadata.shared, 32 * pair.peer.warps)
