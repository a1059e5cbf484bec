"""Reduction kernels for GPUs, as PTX that the driver compiles on first use.

They give the same bits as the host's (cext/collective/kernels.c), so ranks may mix the two. One
thread computes `target[i] = a[i] op b[i]`; an average then divides, by 1 unless the sum is whole.
"""

_FRAME = """\
.version 6.0
.target sm_50
.address_size 64
.visible .entry reduce(
    .param .u64 target, .param .u64 a, .param .u64 b, .param .u64 count, .param .u32 divisor)
{{
.reg .pred %p;
.reg .b16 %half;
.reg .b32 %block, %width, %thread;
.reg .b64 %i, %at;
.reg .b{bits} %x, %y, %s, %t;
mov.u32 %block, %ctaid.x;
mov.u32 %width, %ntid.x;
mov.u32 %thread, %tid.x;
cvt.u64.u32 %i, %thread;
mad.wide.u32 %i, %block, %width, %i;
ld.param.u64 %at, [count];
setp.ge.u64 %p, %i, %at;
@%p ret;
{body};
ret;
}}
"""
_NAN = {32: "0x7fc00000", 64: "0x7ff8000000000000"}


class _Integer:
    """Computes in a register of 32 or 64 bits, which a load extends and a store truncates."""

    def __init__(self, dtype: str, width: int) -> None:
        sign = "u" if dtype.startswith("u") else "s"
        self.bits = max(width, 32)
        self.stored, self.wide = f"{sign}{width}", f"{sign}{self.bits}"

    def load(self, register: str) -> list[str]:
        return [f"ld.{self.stored} {register}, [%at]"]

    def store(self) -> list[str]:
        return [f"st.{self.stored} [%at], %x"]

    def combine(self, op: str) -> list[str]:
        name = {"sum": "add", "avg": "add", "prod": "mul.lo"}.get(op, op)
        return [f"{name}.{self.wide} %x, %x, %y"]

    def divide(self) -> list[str]:
        return [
            f"cvt.{self.wide}.{self.stored} %x, %x",
            f"cvt.{self.wide}.u32 %y, %width",
            f"div.{self.wide} %x, %x, %y",
        ]


class _Float:
    def __init__(self, width: int) -> None:
        self.bits = width

    def load(self, register: str) -> list[str]:
        return [f"ld.b{self.bits} {register}, [%at]"]

    def store(self) -> list[str]:
        return [*self.canonical(), f"st.b{self.bits} [%at], %x"]

    def canonical(self, operands: str = "%x, %x", value: str = "%x") -> list[str]:
        return [
            f"setp.nan.f{self.bits} %p, {operands}",
            f"selp.b{self.bits} %x, {_NAN[self.bits]}, {value}, %p",
        ]

    def combine(self, op: str) -> list[str]:
        if op not in ("min", "max"):
            return [f"{'mul' if op == 'prod' else 'add'}.rn.f{self.bits} %x, %x, %y"]
        # Picking in both orders gives both operands if they are equal; their bits then order zeros.
        test, merge = ("lt", "or") if op == "min" else ("gt", "and")
        return [
            f"setp.{test}.f{self.bits} %p, %x, %y",
            f"selp.b{self.bits} %s, %x, %y, %p",
            f"setp.{test}.f{self.bits} %p, %y, %x",
            f"selp.b{self.bits} %t, %y, %x, %p",
            f"{merge}.b{self.bits} %s, %s, %t",
            *self.canonical("%x, %y", "%s"),
        ]

    def divide(self) -> list[str]:
        return [f"cvt.rn.f{self.bits}.u32 %y, %width", f"div.rn.f{self.bits} %x, %x, %y"]


class _Half(_Float):
    """Computes as float32, and rounds every result to 16 bits."""

    def __init__(self, dtype: str) -> None:
        super().__init__(32)
        self.brain = dtype == "bfloat16"

    def widen(self, register: str) -> list[str]:
        if self.brain:
            return [f"cvt.u32.u16 {register}, %half", f"shl.b32 {register}, {register}, 16"]
        return [f"cvt.f32.f16 {register}, %half"]

    def narrow(self) -> list[str]:
        if not self.brain:
            nan = ["setp.nan.f32 %p, %x, %x", "selp.b16 %half, 0x7e00, %half, %p"]
            return ["cvt.rn.f16.f32 %half, %x", *nan]
        # To nearest even by hand, since only sm_80 and later have an instruction for it.
        return [
            *self.canonical(),
            "shr.u32 %s, %x, 16",
            "and.b32 %s, %s, 1",
            "add.u32 %s, %s, 0x7fff",
            "add.u32 %s, %s, %x",
            "shr.u32 %s, %s, 16",
            "cvt.u16.u32 %half, %s",
        ]

    def load(self, register: str) -> list[str]:
        return ["ld.b16 %half, [%at]", *self.widen(register)]

    def store(self) -> list[str]:
        return [*self.narrow(), "st.b16 [%at], %half"]

    def divide(self) -> list[str]:
        return [*self.narrow(), *self.widen("%x"), *super().divide()]


def reduction(dtype: str, itemsize: int, op: str) -> bytes:
    """A module whose entry `reduce` applies `op` to elements of `dtype`."""
    kind: _Integer | _Float
    if "int" in dtype:
        kind = _Integer(dtype, 8 * itemsize)
    else:
        kind = _Half(dtype) if itemsize == 2 else _Float(8 * itemsize)

    def element(array: str) -> list[str]:
        return [f"ld.param.u64 %at, [{array}]", f"mad.lo.u64 %at, %i, {itemsize}, %at"]

    body = [*element("a"), *kind.load("%x"), *element("b"), *kind.load("%y"), *kind.combine(op)]
    if op == "avg":
        body += ["ld.param.u32 %width, [divisor]", *kind.divide()]
    body += [*element("target"), *kind.store()]
    return _FRAME.format(bits=kind.bits, body=";\n".join(body)).encode()
