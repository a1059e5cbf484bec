"""Runs straight-line PTX on NumPy, with all threads at once. It knows what uccl_py/_ptx.py emits.

The meanings are those of NVIDIA's PTX manual, including that arithmetic gives its own NaN.
tests/gpu runs the same kernels on a GPU.
"""

import re

import numpy as np

_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_TESTS = {"lt": np.less, "gt": np.greater, "eq": np.equal}
_TESTS["nan"] = lambda a, b: np.isnan(a) | np.isnan(b)


def _dtype(name):
    return np.dtype({"s": "i", "b": "u"}.get(name[0], name[0]) + str(int(name[1:]) // 8))


class Kernel:
    def __init__(self, module, name):
        start = module.index(f".entry {name}(")
        head, self._body = module[start : module.index("}", start)].split("{")
        self.parameters = re.findall(r"\.param \.(\w+) (\w+)", head)

    def run(self, blocks, width, arguments, memory):
        """`arguments` are bits, and `memory` has read(address, size) and write(address, data)."""
        threads = np.arange(blocks * width, dtype=np.uint64)
        self._count, self._arguments, self._memory = threads.size, arguments, memory
        self._registers = {"%ctaid.x": threads // width, "%tid.x": threads % width}
        with np.errstate(all="ignore"):
            for opcode, *rest in (line.split(None, 1) for line in self._body.split(";")[:-1]):
                if opcode.startswith("@"):
                    assert rest == ["ret"]
                    stay = self._registers[opcode[1:]] == 0
                    if not stay.any():
                        return
                    if not stay.all():
                        self._registers = {k: bits[stay] for k, bits in self._registers.items()}
                        self._count = int(stay.sum())
                elif opcode not in (".reg", "ret"):
                    self._execute(opcode.split("."), *rest[0].split(", "))

    def _get(self, operand, dtype):
        if operand.startswith("%"):
            bits = self._registers[operand]
        else:
            bits = np.array([int(re.sub("^0[fd]", "0x", operand), 0)], np.uint64)
        return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    def _span(self, operand, dtype):
        """The first address of an access, the memory from there on, and each thread's index."""
        addresses = self._registers[operand.strip("[]")]
        assert not (addresses % dtype.itemsize).any(), "misaligned address"
        start = int(addresses.min())
        data = self._memory.read(start, int(addresses.max()) - start + dtype.itemsize)
        return start, np.frombuffer(data, dtype), (addresses - start) // dtype.itemsize

    def _execute(self, parts, target, *operands):
        name, dtype = parts[0], _dtype(parts[-1])
        if name == "st":
            start, values, places = self._span(target, dtype)
            values = values.copy()
            values[places] = self._get(operands[0], dtype)
            self._memory.write(start, values.tobytes())
            return
        if parts[:2] == ["ld", "param"]:
            result = np.full(self._count, self._arguments[operands[0].strip("[]")], np.uint64)
        elif name == "ld":
            _, values, places = self._span(operands[0], dtype)
            result = values[places]
        elif name == "mad":
            a, b = (self._get(operand, dtype).astype(np.uint64) for operand in operands[:2])
            result = a * b + self._get(operands[2], np.dtype(np.uint64))
        elif name == "selp":
            chosen, other = (self._get(x, _dtype(f"b{parts[1][1:]}")) for x in operands[:2])
            result = np.where(self._registers[operands[2]], chosen, other)
        else:
            result = self._compute(parts, *(self._get(operand, dtype) for operand in operands))
        if result.dtype.kind == "f":
            bits = result.view(f"u{result.itemsize}")
            result = np.where(np.isnan(result), np.iinfo(bits.dtype).max >> 1, bits)
        self._registers[target] = result.astype(np.uint64, copy=False)

    def _compute(self, parts, *values):
        name = parts[0]
        if name in ("mov", "cvt"):
            return values[0].astype(_dtype(parts[-2])) if name == "cvt" else values[0]
        return _TESTS[parts[1]](*values) if name == "setp" else _OPERATIONS[name](*values)
