"""Keeps `torch.compile` out of the backend, as it stays out of one that is written in C++."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Makes compiled code leave its graph to call the class's methods, and run them as they are.

    `torch.compiler.disable` would import the whole compiler, and slow every call.
    """
    skip = eval_frame._FrameAction.SKIP
    with_all_that_it_calls = eval_frame._FrameExecStrategy(skip, skip)
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            eval_frame.set_code_exec_strategy(function.__code__, with_all_that_it_calls)
            function.__dict__["_torchdynamo_disable"] = True
    return cls
