"""The reduction kernels for GPUs, as one module of PTX that the driver compiles.

They give the same bits as the host's (cext/collective/kernels.pxd), so ranks may mix the two. Each
computes `target[i]` from `a[i]` and `b[i]`, or from `a[i]` alone if it widens or narrows.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

# A block of THREADS threads handles BLOCK_ELEMENTS elements, as cext/gpu/gpu_call.pyx expects. Each
# thread loads all its operands before it stores, since one load at a time would leave memory idle.
THREADS = 256
BLOCK_ELEMENTS = 4 * THREADS

_HEADER = ".version 6.0\n.target sm_50\n.address_size 64\n"
_ENTRY = """\
.visible .entry {name}(
    .param .u64 target, .param .u64 a, .param .u64 b, .param .u64 count,
    .param .f32 weight_a, .param .f32 weight_b, .param .f32 divisor)
{{
.reg .pred %p;
.reg .b16 %half;
.reg .b32 %block, %thread, %weight_a, %weight_b, %divisor;
.reg .b64 %target, %a, %b, %last, %first, %i, %at;
.reg .b{bits} %x, %y, %r, %s, %t, %x<4>, %y<4>;
ld.param.u64 %target, [target];
ld.param.u64 %a, [a];
ld.param.u64 %b, [b];
ld.param.u64 %last, [count];
ld.param.f32 %weight_a, [weight_a];
ld.param.f32 %weight_b, [weight_b];
ld.param.f32 %divisor, [divisor];
sub.u64 %last, %last, 1;
mov.u32 %block, %ctaid.x;
mov.u32 %thread, %tid.x;
cvt.u64.u32 %first, %thread;
mad.wide.u32 %first, %block, {block_elements}, %first;
{body};
ret;
}}
"""


class _Access(NamedTuple):
    """A load or store of `register`, as PTX's `kind`, at `offset` bytes into an element."""

    register: str
    array: str
    kind: str
    stride: int
    offset: int = 0

    def address(self) -> list[str]:
        return [
            f"mad.lo.u64 %at, %i, {self.stride}, %{self.array}",
            f"add.u64 %at, %at, {self.offset}",
        ]


def _entry(
    name: str, bits: int, loads: list[_Access], work: list[str], stores: list[_Access]
) -> str:
    body = []
    starts = list(enumerate(range(0, BLOCK_ELEMENTS, THREADS)))
    for index, start in starts:
        # Past the end, a thread loads the last element, and never stores it.
        body += [f"add.u64 %i, %first, {start}", "min.u64 %i, %i, %last"]
        for load in loads:
            body += [*load.address(), f"ld.global.{load.kind} {load.register}{index}, [%at]"]
    for index, start in starts:
        body += [f"add.u64 %i, %first, {start}", "setp.gt.u64 %p, %i, %last", "@%p ret"]
        body += [f"mov.b{bits} {load.register}, {load.register}{index}" for load in loads]
        body += work
        for store in stores:
            body += [*store.address(), f"st.global.{store.kind} [%at], {store.register}"]
    return _ENTRY.format(name=name, bits=bits, block_elements=BLOCK_ELEMENTS, body=";\n".join(body))


class _Type:
    """Computes on %x and %y, in registers of 32 or 64 bits, and leaves the result in %x."""

    def __init__(self, name: str, size: int, sign: str = "u") -> None:
        self.name, self.size, self.sign = name, size, sign
        self.bits = max(8 * size, 32)

    def element(self, register: str, array: str) -> _Access:
        return _Access(register, array, f"{self.sign}{8 * self.size}", self.size)

    def reduction(self, op: str, work: list[str]) -> str:
        loads = [self.element("%x", "a"), self.element("%y", "b")]
        return _entry(f"{op}_{self.name}", self.bits, loads, work, [self.element("%x", "target")])

    def conversions(self, bits: int, parts: int, widen: list[str], narrow: list[str]) -> list[str]:
        """The kernels to and from the sums of an average, each of `parts` numbers of `bits`."""
        size = bits // 8

        def wide(array: str) -> list[_Access]:
            return [
                _Access(register, array, f"b{bits}", parts * size, part * size)
                for part, register in enumerate(["%x", "%y"][:parts])
            ]

        return [
            _entry(f"widen_{self.name}", bits, [self.element("%x", "a")], widen, wide("target")),
            _entry(f"narrow_{self.name}", bits, wide("a"), narrow, [self.element("%x", "target")]),
        ]


# ---- Integers, which a load extends and a store truncates

_SPLIT_MEAN = [
    # The sum is y * 2**32 + x. Long division by t gives its floor, in s.
    "shr.u64 %s, %x, 32",
    "add.s64 %y, %y, %s",
    "and.b64 %x, %x, 0xffffffff",
    "rem.s64 %r, %y, %t",
    "setp.lt.s64 %p, %r, 0",
    "selp.b64 %s, %t, 0, %p",
    "add.s64 %r, %r, %s",
    "sub.s64 %s, %y, %r",
    "div.s64 %s, %s, %t",
    "shl.b64 %s, %s, 32",
    "shl.b64 %r, %r, 32",
    "or.b64 %r, %r, %x",
    "div.s64 %x, %r, %t",
    "add.s64 %s, %s, %x",
    # A negative sum that leaves a remainder rounds up instead.
    "rem.s64 %r, %r, %t",
    "min.s64 %r, %r, 1",
    "shr.u64 %y, %y, 63",
    "and.b64 %r, %r, %y",
    "add.s64 %x, %s, %r",
]


def _integer_kernels(name: str, size: int) -> list[str]:
    kind = _Type(name, size, "u" if name.startswith("u") else "s")
    opcodes = {"sum": "add", "prod": "mul.lo", "min": "min", "max": "max"}
    kernels = [
        kind.reduction(op, [f"{opcode}.{kind.sign}{kind.bits} %x, %x, %y"])
        for op, opcode in opcodes.items()
    ]
    bits = 32 if size == 1 else 64
    ranks = f"cvt.rzi.s{bits}.f32 %t, %divisor"
    if size < 8:
        return kernels + kind.conversions(bits, 1, [], [ranks, f"div.s{bits} %x, %x, %t"])
    halves = [f"shr.{kind.sign}64 %y, %x, 32", "and.b64 %x, %x, 0xffffffff"]
    return kernels + kind.conversions(bits, 2, halves, [ranks, *_SPLIT_MEAN])


# ---- Floats. Those of fewer than 32 bits compute as float32.


class _Float(_Type):
    def __init__(self, name: str, size: int, largest: float) -> None:
        super().__init__(name, size)
        self.largest, self.f, self.b = largest, f"f{self.bits}", f"b{self.bits}"

    def constant(self, value: float) -> str:
        if self.bits == 64:
            return f"0d{struct.pack('>d', value).hex()}"
        return f"0f{struct.pack('>f', value).hex()}"

    def decode(self, register: str) -> list[str]:
        return []

    def encode(self) -> list[str]:
        return self.replace_nan(self.constant(float("nan")), "%x", "%x")

    def replace_nan(self, nan: str, first: str, second: str) -> list[str]:
        return [f"setp.nan.{self.f} %p, {first}, {second}", f"selp.{self.f} %x, {nan}, %x, %p"]

    def extreme(self, test: str, merge: str) -> list[str]:
        # Picking in both orders gives both operands if they are equal; their bits then order zeros.
        return [
            f"setp.{test}.{self.f} %p, %y, %x",
            f"selp.{self.b} %t, %y, %x, %p",
            f"setp.{test}.{self.f} %p, %x, %y",
            f"mov.{self.b} %r, %x",
            f"selp.{self.b} %x, %x, %y, %p",
            f"{merge}.{self.b} %x, %x, %t",
            *self.replace_nan(self.constant(float("nan")), "%r", "%y"),
        ]

    def average(self) -> list[str]:
        f, one = self.f, self.constant(1)

        def scaled(weight: str) -> list[str]:
            move = "cvt.f64.f32" if self.bits == 64 else "mov.b32"
            return [f"{move} %t, %{weight}", f"mul.rn.{f} %t, %t, %s"]

        return [
            f"abs.{f} %r, %x",
            f"abs.{f} %s, %y",
            f"max.{f} %r, %r, %s",
            f"setp.gt.{f} %p, %r, {one}",
            f"selp.{f} %s, {self.constant(2**-32)}, {one}, %p",
            *scaled("weight_a"),
            f"mul.rn.{f} %x, %x, %t",
            *scaled("weight_b"),
            f"mul.rn.{f} %y, %y, %t",
            f"add.rn.{f} %x, %x, %y",
            *scaled("divisor"),
            f"div.rn.{f} %x, %x, %t",
            # Rounding must not take the mean of finite numbers to infinity.
            f"max.{f} %r, %r, {self.constant(self.largest)}",
            f"setp.gt.{f} %p, %x, %r",
            f"selp.{self.b} %x, %r, %x, %p",
            f"neg.{f} %r, %r",
            f"setp.lt.{f} %p, %x, %r",
            f"selp.{self.b} %x, %r, %x, %p",
        ]

    def operations(self) -> dict[str, list[str]]:
        return {
            "sum": [f"add.rn.{self.f} %x, %x, %y"],
            "prod": [f"mul.rn.{self.f} %x, %x, %y"],
            "min": self.extreme("lt", "or"),
            "max": self.extreme("gt", "and"),
            "avg": self.average(),
        }

    def kernels(self) -> list[str]:
        return [
            self.reduction(op, [*self.decode("%x"), *self.decode("%y"), *work, *self.encode()])
            for op, work in self.operations().items()
        ]


class _Float16(_Float):
    def decode(self, register: str) -> list[str]:
        return [f"cvt.u16.u32 %half, {register}", f"cvt.f32.f16 {register}, %half"]

    def encode(self) -> list[str]:
        return [
            "setp.nan.f32 %p, %x, %x",
            "cvt.rn.f16.f32 %half, %x",
            "cvt.u32.u16 %x, %half",
            "selp.b32 %x, 0x7e00, %x, %p",
        ]


def _round_off(source: str, dropped: int) -> list[str]:
    """Drops low bits into %s, to nearest even. Only recent GPUs have instructions for it."""
    return [
        f"shr.u32 %s, {source}, {dropped}",
        "and.b32 %s, %s, 1",
        f"add.u32 %s, %s, {(1 << dropped - 1) - 1}",
        f"add.u32 %s, %s, {source}",
        f"shr.u32 %s, %s, {dropped}",
    ]


class _BFloat16(_Float):
    def decode(self, register: str) -> list[str]:
        return [f"shl.b32 {register}, {register}, 16"]

    def encode(self) -> list[str]:
        return [*super().encode(), *_round_off("%x", 16), "mov.b32 %x, %s"]


class _Float8(_Float16):
    """`top`, `infinity` and `nan` are the codes for the largest finite value, infinity and NaN."""

    def __init__(self, name: str, mantissa: int, top: int, infinity: int, nan: int) -> None:
        super().__init__(name, 1, 0)
        self.mantissa, self.bias = mantissa, (1 << 6 - mantissa) - 1
        self.top, self.infinity, self.nan = top, infinity, nan

    def decode(self, register: str) -> list[str]:
        # Its bits, moved into a float16, lack only the difference of the two biases.
        return [
            f"and.b32 %s, {register}, 0x7f",
            f"setp.eq.u32 %p, %s, {self.nan}",
            f"shl.b32 %s, %s, {10 - self.mantissa}",
            "selp.b32 %s, 0x7e00, %s, %p",
            f"and.b32 {register}, {register}, 0x80",
            f"shl.b32 {register}, {register}, 8",
            f"or.b32 {register}, {register}, %s",
            *super().decode(register),
            f"mul.rn.f32 {register}, {register}, {self.constant(2.0 ** (15 - self.bias))}",
        ]

    def encode(self) -> list[str]:
        # Adding this number rounds to a subnormal, because the last bits of both have one value.
        coarse = self.constant(2.0 ** (24 - self.bias - self.mantissa))
        return [
            "and.b32 %r, %x, 0x7fffffff",
            *_round_off("%r", 23 - self.mantissa),
            f"sub.u32 %s, %s, {127 - self.bias << self.mantissa}",
            f"min.u32 %s, %s, {self.top}",
            f"add.rn.f32 %t, %r, {coarse}",
            "and.b32 %t, %t, 0xff",
            f"setp.lt.f32 %p, %r, {self.constant(2.0 ** (1 - self.bias))}",
            "selp.b32 %s, %t, %s, %p",
            "setp.eq.u32 %p, %r, 0x7f800000",
            f"selp.b32 %s, {self.infinity}, %s, %p",
            "shr.u32 %t, %x, 24",
            "and.b32 %t, %t, 0x80",
            "or.b32 %s, %s, %t",
            "setp.nan.f32 %p, %x, %x",
            f"selp.b32 %x, {self.nan}, %s, %p",
        ]

    def operations(self) -> dict[str, list[str]]:
        return {op: work for op, work in super().operations().items() if op != "avg"}

    def kernels(self) -> list[str]:
        narrow = ["div.rn.f32 %x, %x, %divisor", *self.encode()]
        widen = [*self.decode("%x"), *_Float.encode(self)]
        return super().kernels() + self.conversions(32, 1, widen, narrow)


def _entries() -> Iterable[str]:
    for size in (1, 2, 4, 8):
        for sign in ("", "u"):
            yield from _integer_kernels(f"{sign}int{8 * size}", size)
    for kind in (
        _Float16("float16", 2, 65504),
        _BFloat16("bfloat16", 2, float.fromhex("0x1.fep127")),
        _Float("float32", 4, float.fromhex("0x1.fffffep127")),
        _Float("float64", 8, float.fromhex("0x1.fffffffffffffp1023")),
        _Float8("float8_e4m3fn", 3, top=0x7E, infinity=0x7E, nan=0x7F),
        _Float8("float8_e5m2", 2, top=0x7B, infinity=0x7C, nan=0x7E),
    ):
        yield from kind.kernels()


def module() -> bytes:
    """Its entries are named like `sum_float32`, `widen_int8` and `narrow_int8`."""
    return (_HEADER + "".join(_entries())).encode()
