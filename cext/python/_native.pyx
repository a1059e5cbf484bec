"""The binding between uccl_py and the engine. Private; uccl_py/_native.pyi lists it."""

# It is one module, in parts, so that it holds one copy of the engine. The parts keep these rules:
#
# - No Python code runs, and the GIL is never taken, with an engine locked. So it is safe to lock an
#   engine while holding the GIL, even from a destructor.
# - The GIL guards the binding's own state. A pointer that a waiter reads without the GIL changes
#   only with the engine locked too.
# - References point from a request to its flow to its endpoint, and the collector never clears
#   them, so objects go in that order. An endpoint knows its children only by address.

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer)
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport UINT64_MAX, int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from cext.base cimport fault as faults
from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK, Fault, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get, atomic_set, sched_yield
from cext.collective cimport comm as comms, executor, kernels, program, signature
from cext.collective.placement cimport Placement, Reach
from cext.core cimport api as core_api, packet
from cext.core.api cimport GROUP_MAX, NEVER, Core, core_note_event
from cext.core.packet cimport PRIORITIES, PRIORITY_DEFAULT
from cext.engine.engine cimport (
    Condition, Engine, engine_acquire, engine_devices, engine_inherited, engine_lock,
    engine_note_error, engine_poll, engine_release, engine_transmit, engine_unlock, engine_wait)
from cext.engine.mr_cache cimport (
    MR_UNSHARED, MrEntry, engine_reaches_memory, mr_acquire, mr_describe, mr_flush, mr_release,
    mr_share)
from cext.gpu.allocations cimport Allocation, allocation_export, allocation_find, allocation_pin
from cext.gpu.blocks cimport BLOCK_PINNED, Block, Store, block_give, block_take, store_trim
from cext.gpu.cuda cimport (
    CUDA_CAPTURE_IMPLICIT, POINTER_DEVICE_ORDINAL, STREAM_LEGACY, STREAM_NON_BLOCKING,
    STREAM_PRIORITY_HIGHEST, cuda, cuda_check, cuda_enter, cuda_leave, cuda_load)
from cext.gpu.gpu_call cimport GpuCall, Kernel
from cext.gpu.gpu_progress cimport (
    GpuProgress, gpu_call_create, gpu_call_free, gpu_progress_add, gpu_progress_start,
    gpu_progress_stop)
from cext.gpu.slices cimport Arrivals, arrivals_waiting, arrivals_watch, next_slice
from cext.gpu.streams cimport stream_await, stream_follow
from cext.python cimport dlpack
from cext.settings cimport setting_rows
from cext.settings.settings cimport Settings, settings_describe, settings_load
from cext.wire.interface cimport DEVICES_MAX, Device, Span, address_format

import bisect
import collections
import contextlib
import itertools
import math
import numbers
import operator
import os
import re
import sys

import numpy

from uccl_py import _errors, _ptx

include "errors.pxi"
include "gpus.pxi"
include "foreign.pxi"
include "arguments.pxi"
include "settings.pxi"
include "devices.pxi"
include "endpoint.pxi"
include "registration.pxi"
include "memory.pxi"
include "passage.pxi"
include "waiters.pxi"
include "transfer.pxi"
include "flow.pxi"
include "tag_queue.pxi"
include "cancel.pxi"
include "bell.pxi"
include "stats.pxi"
include "arrays.pxi"
include "plan.pxi"
include "placed.pxi"
include "operation.pxi"
include "group.pxi"
