"""llama.cpp's quantised experts, from the libraries of `llama-cpp-python`, which pip builds for the host.

GGML_LIBRARIES may name another folder that has them. Weights are repacked, as llama.cpp does when it loads a model.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import torch

from moeroute.bench import Peer

_F32, _I32 = 0, 26
_TYPES = {"int8": 8, "int4": 2, "mxfp4": 39}  # Q8_0, Q4_0 and MXFP4.
_PACKAGE = importlib.util.find_spec("llama_cpp")
_FOLDER = os.environ.get("GGML_LIBRARIES") or (_PACKAGE and Path(_PACKAGE.origin).parent / "lib")


class _Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Library:
    """Every argument here is a word, and so is every result."""

    def __getattr__(self, name):
        function = getattr(ctypes.CDLL(str(Path(_FOLDER, "libggml-cpu.so"))), f"ggml_{name}")
        function.restype = c_void_p
        setattr(
            self, name, lambda *words: function(*(c_int64(w or 0) if isinstance(w, int | None) else w for w in words))
        )
        return getattr(self, name)


ggml = _Library()


_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)


def _context():
    ggml.log_set(_SILENCE, None)
    return ggml.init(_Options(1 << 20, None, True))


@functools.cache
def _backend():
    backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(backend, c_int(torch.get_num_threads()))
    return backend


def _repacking_buffer_type():
    device = ggml.backend_get_device(_backend())
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
    return next(extra for extra in itertools.takewhile(bool, extras) if b"REPACK" in _name_of(extra))


def _name_of(buffer_type):
    return ctypes.string_at(ggml.backend_buft_name(buffer_type))


class _Owned:
    """A context, and the memory of its tensors."""

    def __init__(self):
        self.context, self.buffer = _context(), None

    def __del__(self):
        ggml.backend_buffer_free(self.buffer)
        ggml.free(self.context)


class _Weight(_Owned):
    def __init__(self, weight, format):
        super().__init__()
        experts, n, k = weight.shape
        self.tensor = ggml.new_tensor_3d(self.context, _TYPES[format], k, n, experts)
        packed = torch.empty(experts, ggml.nbytes(self.tensor) // experts, dtype=torch.uint8)
        for matrix, out in zip(weight, packed, strict=True):
            values = matrix.float()
            ggml.quantize_chunk(_TYPES[format], values.data_ptr(), out.data_ptr(), 0, n, k, None)
        repacks = format != "int8"  # On x86 there is no repacked Q8_0.
        buffer_type = _repacking_buffer_type() if repacks else ggml.backend_cpu_buffer_type()
        self.buffer = ggml.backend_alloc_ctx_tensors_from_buft(self.context, buffer_type)
        ggml.backend_tensor_set(self.tensor, packed.data_ptr(), 0, packed.nbytes)


class _Graph(_Owned):
    """What llama.cpp builds for a block's experts."""

    def __init__(self, batch, gate, up, down):
        super().__init__()
        context, count, (_, _, k, hidden, *_) = self.context, batch.case.tokens, batch.model
        inputs = {
            ggml.new_tensor_3d(context, _F32, hidden, 1, count): batch.tokens.float(),
            ggml.new_tensor_2d(context, _I32, k, count): batch.ids,
            ggml.new_tensor_3d(context, _F32, 1, k, count): batch.weights,
        }
        tokens, ids, weights = inputs
        rows = ggml.swiglu_split(context, *(ggml.mul_mat_id(context, x.tensor, tokens, ids) for x in (gate, up)))
        rows = ggml.mul(context, ggml.mul_mat_id(context, down.tensor, rows, ids), weights)
        slots = [ggml.view_2d(context, rows, hidden, count, 4 * k * hidden, 4 * j * hidden) for j in range(k)]
        self.result, self.graph = functools.reduce(partial(ggml.add, context), slots), ggml.new_graph(context)
        ggml.build_forward_expand(self.graph, self.result)
        self.buffer, self.weights = ggml.backend_alloc_ctx_tensors(context, _backend()), (gate, up, down)
        for tensor, values in inputs.items():
            ggml.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)
        self.out = torch.empty(count, hidden)

    def __call__(self):
        ggml.backend_graph_compute(_backend(), self.graph)
        ggml.backend_tensor_get(self.result, self.out.data_ptr(), 0, self.out.nbytes)
        return self.out


def ggml_experts(batch):
    format = batch.case.format
    if format not in _TYPES or batch.case.backward:
        return None

    def convert():
        gate_up, down = batch.floating_projections
        return [_Weight(weight, format) for weight in (*gate_up.chunk(2, 1), down)]

    return partial(_Graph(batch, *batch.of_layer("ggml", convert)))


PEERS = [Peer("llama.cpp", ["experts"], ggml_experts)]
INSTALLED = PEERS if _FOLDER else []
