"""Runs straight-line PTX on NumPy, with all threads at once. It knows what uccl_py/_ptx.py emits.

The meanings are those of NVIDIA's PTX manual, including that arithmetic gives its own NaN.
"""

import re

import numpy as np

_BINARY = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_BINARY |= {"and": np.bitwise_and, "or": np.bitwise_or, "shl": np.left_shift, "shr": np.right_shift}
_TESTS = {"lt": np.less, "gt": np.greater, "ge": np.greater_equal}
_TESTS["nan"] = lambda a, b: np.isnan(a) | np.isnan(b)


def _dtype(name):
    return np.dtype({"s": "i", "b": "u"}.get(name[0], name[0]) + str(int(name[1:]) // 8))


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


class Kernel:
    def __init__(self, text):
        self.parameters = re.findall(r"\.param \.(\w+) (\w+)", text)
        body = text[text.index("{") + 1 : text.rindex("}")]
        self._statements = [line.strip().split(None, 1) for line in body.split(";")[:-1]]

    def run(self, blocks, width, arguments, memory):
        """`memory` has read(address, size) and write(address, data)."""
        threads = np.arange(blocks * width, dtype=np.uint64)
        self._count, self._arguments, self._memory = threads.size, arguments, memory
        self._registers = {"%ctaid.x": threads // width, "%tid.x": threads % width}
        self._registers["%ntid.x"] = np.full_like(threads, width)
        with np.errstate(all="ignore"):
            for opcode, *rest in self._statements:
                if opcode.startswith("@"):
                    assert rest == ["ret"]
                    stay = self._registers[opcode[1:]] == 0
                    self._registers = {name: bits[stay] for name, bits in self._registers.items()}
                    self._count = int(stay.sum())
                elif opcode not in (".reg", "ret"):
                    self._execute(opcode.split("."), *rest[0].split(", "))

    def _get(self, operand, dtype):
        if operand.startswith("%"):
            bits = self._registers[operand]
        else:
            bits = np.full(self._count, int(operand, 0), np.uint64)
        return bits.astype(f"u{dtype.itemsize}").view(dtype)

    def _start(self, operand, dtype):
        addresses = self._registers[operand.strip("[]")]
        assert addresses[0] % dtype.itemsize == 0, "misaligned address"
        assert (np.diff(addresses) == dtype.itemsize).all()
        return int(addresses[0])

    def _execute(self, parts, target, *operands):
        name, dtype = parts[0], _dtype(parts[-1])
        if name == "st":
            self._memory.write(self._start(target, dtype), self._get(operands[0], dtype).tobytes())
            return
        if parts[:2] == ["ld", "param"]:
            result = np.full(self._count, self._arguments[operands[0].strip("[]")], dtype)
        elif name == "ld":
            data = self._memory.read(self._start(operands[0], dtype), self._count * dtype.itemsize)
            result = np.frombuffer(data, dtype)
        elif name == "mad":
            a, b = (self._get(operand, dtype).astype(np.uint64) for operand in operands[:2])
            result = a * b + self._get(operands[2], np.dtype(np.uint64))
        else:
            result = self._compute(parts, *(self._get(operand, dtype) for operand in operands))
        if result.dtype.kind == "f":
            bits = result.view(f"u{result.itemsize}")
            result = np.where(np.isnan(result), np.iinfo(bits.dtype).max >> 1, bits)
        self._registers[target] = result.astype(np.uint64)

    def _compute(self, parts, *values):
        name = parts[0]
        if name in ("mov", "cvt"):
            return values[0].astype(_dtype(parts[-2])) if name == "cvt" else values[0]
        if name == "setp":
            return _TESTS[parts[1]](*values)
        if name == "selp":
            return np.where(values[2], values[0], values[1])
        return _divide(*values) if name == "div" else _BINARY[name](*values)
