"""Counts the bytes that a compiled GPU program reads and writes, from its HLO text.

Each kernel is charged once for each result and each operand, or for the part of an
operand that it slices or gathers. Caches are ignored. XLA's `cost_analysis` cannot
replace this: it does not tell the branches of a conditional apart.
"""

import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.M)
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_CALLEES = re.compile(r"(?:calls|body|_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%[\w.-]+")
_HOST_MEMORY_SPACE = "S(5)"

_NO_TRAFFIC_OPCODES = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "copy-done",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
_CONTROL_FLOW_OPCODES = {"conditional", "while"}
_SLICING_OPCODES = {"dynamic-slice", "gather", "slice"}
_ONE_TO_ONE_OPCODES = {"bitcast", "convert", "reshape", "transpose"}
_COLLECTIVE = re.compile(r"all-|collective-|ragged-|reduce-scatter|send|recv")


class ArrayType(NamedTuple):
    size: int
    itemsize: int
    is_on_host: bool


class Traffic(NamedTuple):
    """Bytes moved in device memory, and between the device and the host."""

    device_bytes: float = 0
    host_bytes: float = 0


@dataclasses.dataclass
class Instruction:
    opcode: str
    results: list[ArrayType]
    is_root: bool
    callees: list[str]
    parameter_index: int | None
    operands: list["Instruction"]
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def size(self):
        return sum(result.size for result in self.results)


class Program:
    def __init__(self, compiled):
        self.computations = {}
        text = re.sub(r"/\*.*?\*/", "", compiled.as_text())
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = _parse_instructions(body)
            if is_entry:
                self.entry = name
        memory = compiled.memory_analysis()
        self.peak_bytes = (
            memory.argument_size_in_bytes
            + memory.output_size_in_bytes
            + memory.temp_size_in_bytes
            - memory.alias_size_in_bytes
        )

    def count_traffic(self, select_branch=min, computation=None):
        """Sums the traffic of `computation`, by default the entry computation.

        `select_branch` is `min` or `max`. A loop counts as running 0 or 1 times.
        """
        subtotals = [Traffic()]
        for instruction in self.computations[computation or self.entry]:
            if instruction.opcode in _CONTROL_FLOW_OPCODES:
                branches = [
                    self.count_traffic(select_branch, x) for x in instruction.callees
                ]
                if instruction.opcode == "while":
                    branches.append(Traffic())
                subtotals.append(select_branch(branches))
            elif instruction.opcode not in _NO_TRAFFIC_OPCODES:
                subtotals.append(self._count_kernel_traffic(instruction))
        return Traffic(*map(sum, zip(*subtotals, strict=True)))

    def count_conditionals(self):
        return sum(x.opcode in _CONTROL_FLOW_OPCODES for x in self._list_instructions())

    def list_collective_sizes(self):
        """Returns the element count that each collective takes from each device."""
        return [
            sum(operand.size for operand in x.operands)
            for x in self._list_instructions()
            if _COLLECTIVE.match(x.opcode) and not x.opcode.endswith("-done")
        ]

    def _list_instructions(self):
        return [x for body in self.computations.values() for x in body]

    def _count_kernel_traffic(self, kernel):
        # The result of a copy-start also lists its source and a context.
        is_async_copy = kernel.opcode == "copy-start"
        accesses = [(x, 1) for x in kernel.results[: 1 if is_async_copy else None]]
        for operand in {id(x): x for x in kernel.operands}.values():
            fraction = self._get_read_fraction(kernel, operand)
            accesses += [(array, fraction) for array in operand.results]
        totals = {False: 0, True: 0}
        for array, fraction in accesses:
            totals[array.is_on_host] += array.size * array.itemsize * fraction
        return Traffic(device_bytes=totals[False], host_bytes=totals[True])

    def _get_read_fraction(self, user, operand):
        """Returns the fraction of `operand`'s elements that `user` reads."""
        if user.opcode in _SLICING_OPCODES and user.operands[0] is operand:
            return min(user.size / operand.size, 1)
        if user.opcode in _ONE_TO_ONE_OPCODES:
            aliases = [user] if user.users else []
        elif user.opcode == "fusion":
            aliases = [
                x
                for x in self.computations[user.callees[0]]
                if x.parameter_index is not None
                and user.operands[x.parameter_index] is operand
            ]
        else:
            return 1
        if not aliases or any(x.is_root for x in aliases):
            return 1
        return min(
            sum(self._get_read_fraction(u, x) for x in aliases for u in x.users), 1
        )


def _parse_instructions(body):
    instructions = {}
    for root, name, types, opcode, operands, attributes in _INSTRUCTION.findall(body):
        results = [
            ArrayType(
                size=math.prod(int(n) for n in shape.split(",") if n),
                itemsize=int(bits or 8) // 8,
                is_on_host=_HOST_MEMORY_SPACE in layout,
            )
            for bits, shape, layout in _ARRAY_TYPE.findall(types)
        ]
        instruction = instructions[name] = Instruction(
            opcode=opcode,
            results=results,
            is_root=bool(root),
            callees=_NAME.findall(" ".join(_CALLEES.findall(attributes))),
            parameter_index=int(operands) if opcode == "parameter" else None,
            operands=[instructions[x] for x in _NAME.findall(operands)],
        )
        for operand in instruction.operands:
            operand.users.append(instruction)
    return list(instructions.values())
