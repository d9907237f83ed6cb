"""Compiles for an H100 with XLA's GPU compiler, on a host that has no GPU."""

import functools
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TARGET_CONFIG = Path(__file__).with_name("h100_target.txtpb").read_text()
LAUNCH_PATTERN = re.compile(
    r"kernel=(\w+),.*blocks: \{(\d+), 1, 1\}, threads/block: \{(\d+), 1, 1"
)


@functools.cache
def make_mesh(device_count):
    """Returns a mesh of compile-only devices, whose only axis is "devices"."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=TARGET_CONFIG, topology=f"1x1x{device_count}"
    )
    return Mesh(topology.devices, "devices")


def make_sharding(*spec, device_count=1):
    return NamedSharding(make_mesh(device_count), PartitionSpec(*spec))


def make_host_sharding():
    # A concrete mesh of compile-only devices would drop the memory kind.
    mesh = make_mesh(1).abstract_mesh
    return NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")


def compile_for_h100(function, *arguments, **jit_options):
    """Compiles `function` for abstract `arguments`. Unsharded ones are on one GPU."""
    arguments = jax.tree.map(
        lambda x: x.update(sharding=x.sharding or make_sharding()), arguments
    )
    return jax.jit(function, **jit_options).lower(*arguments).compile()


class KernelLaunch(NamedTuple):
    """One launch of a kernel without loops, such as an elementwise fusion.

    Attributes:
        thread_count: The threads in the grid.
        instruction_count: The SASS instructions of each thread, with its address
            arithmetic and its loads of scalars.
        register_count: The registers of each thread.
    """

    thread_count: int
    instruction_count: int
    register_count: int


def list_kernel_launches(function, *arguments, dump_directory, **jit_options):
    options = {"xla_dump_to": str(dump_directory), "xla_dump_emitter_re": "llvm|ptx"}
    compile_for_h100(function, *arguments, compiler_options=options, **jit_options)
    kernels = {
        name: assemble_kernel(path)
        for path in dump_directory.glob("*.ptx")
        for name in re.findall(r"\.entry (\w+)", path.read_text())
    }
    (thunks,) = dump_directory.glob("*.thunk_sequence.txt")
    return [
        KernelLaunch(int(blocks) * int(threads), *kernels[name])
        for name, blocks, threads in LAUNCH_PATTERN.findall(thunks.read_text())
    ]


def assemble_kernel(ptx_path):
    """Returns the instruction and register counts of the only kernel in `ptx_path`."""
    cubin_path = ptx_path.with_suffix(".cubin")
    arguments = "--verbose", "-arch=sm_90a", ptx_path, "-o", cubin_path
    report = run_tool("nvidia-cuda-nvcc", "ptxas", *arguments)
    listing = run_tool("nvidia-cuda-nvdisasm", "nvdisasm", "--print-code", cubin_path)
    # Only padding follows the last EXIT.
    addresses = re.findall(r"/\*[0-9a-f]{4,}\*/", listing[: listing.rindex("EXIT")])
    (register_count,) = re.findall(r"Used (\d+) registers", report)
    return len(addresses), int(register_count)


def run_tool(distribution, name, *arguments):
    (tool,) = (x.locate() for x in metadata.files(distribution) if x.name == name)
    return subprocess.check_output(
        [tool, *arguments], text=True, stderr=subprocess.STDOUT
    )
