"""A device for machines that have none. It computes on the CPU, and is as strict as a GPU.

Its tensors do not mix with the CPU's, autograd gives it a thread, it draws from a generator of its own, it counts each
time that the host has to wait for it, and after one bad index it refuses all work. Importing this changes what torch
takes for the machine's accelerator, so it belongs in a process of its own.
"""

from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "standin"
_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# What they return, or its size, is needed by the host.
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CHECKED_IN_THE_KERNEL = ("out of range in self", "out of bounds", "between 0 and 1")
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)


class Backend(backend_registration._DummyBackendModule):
    """It becomes `torch.standin`."""

    def __init__(self):
        self.generator = torch.Generator()
        self.waits = 0
        self.asserted = self.capturing = False
        self.captured = []

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
DEVICE = torch.device(NAME, 0)


def _alias(tensor, of):
    """Make a tensor of the device look at the memory of one of the CPU."""
    memory = of.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    borrowed.owner = memory
    layout = of.storage_offset(), of.shape, of.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_ON_HOST, tensor, borrowed, *layout)
    return tensor


def _mapped(function, kinds, value):
    """As torch's `tree_map_only`, which takes longer than the kernels."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, kinds, each) for each in value])
    return function(value) if isinstance(value, kinds) else value


@cache
def _tensor_slots(operator):
    return [str(slot.type) == "Tensor" for slot in operator._schema.arguments]


@contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(backend.get_rng_state())
        try:
            yield
        finally:
            backend.set_rng_state(torch.get_rng_state())


class _Launch:
    """One operation, with its arguments as the CPU's kernel needs them."""

    def __init__(self, operator, args, kwargs):
        self.operator, self.tensors, self.originals = operator, [], {}
        args, values = _mapped(self._to_host, (torch.Tensor, torch.device), (args, list(kwargs.values())))
        self.kwargs = dict(zip(kwargs, values, strict=True))
        # The dispatcher hands a wrapped number to Python as a number.
        self.args = [
            torch.scalar_tensor(value, dtype=torch.result_type(value, value), device="cpu")
            if takes_tensor and isinstance(value, int | float)
            else value
            for value, takes_tensor in zip(args, _tensor_slots(operator), strict=False)
        ]

    def _to_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        self.tensors.append(twin := value)
        if not value.is_cpu:
            memory = vars(value.untyped_storage()).get("owner", torch.UntypedStorage())
            twin = torch.empty((), dtype=value.dtype, device="cpu")
            twin.set_(memory, value.storage_offset(), value.shape, value.stride())
        self.originals[id(twin)] = value
        return twin

    def _to_device(self, result):
        original = self.originals.get(id(result))
        if original is None:
            return _alias(torch._C._acc.create_empty_tensor((0,), result.dtype), result)
        return original if original.is_cpu or original.shape == result.shape else _alias(original, result)

    def run(self):
        with _own_generator() if torch.Tag.nondeterministic_seeded in self.operator.tags else nullcontext():
            try:
                return _mapped(self._to_device, torch.Tensor, self.operator(*self.args, **self.kwargs))
            except (RuntimeError, IndexError) as error:
                backend.asserted |= any(words in str(error) for words in _CHECKED_IN_THE_KERNEL)
                raise


def _makes_host_wait(operator, tensors):
    if operator is aten.copy_.default:
        return tensors[0].is_cpu != tensors[1].is_cpu  # CUDA waits for a copy in either direction
    if operator.overloadpacket in _INDEXING:
        return any(tensor.dtype is torch.bool for tensor in tensors[1:])
    return not _WAITING.isdisjoint(operator.tags)


def _dispatch(operator, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if operator.is_view or operator is aten.as_strided_.default:
            return operator.redispatch(_ON_HOST, *args, **kwargs)
        if backend.asserted:
            raise RuntimeError("an assert in a kernel has failed")
        with torch._C._AutoDispatchBelowADInplaceOrView():
            launch = _Launch(operator, args, kwargs)
        may_mix = operator is aten.copy_.default or operator.overloadpacket in _INDEXING
        if not may_mix and any(tensor.is_cpu and tensor.ndim for tensor in launch.tensors):
            raise RuntimeError(f"`{operator}` is given tensors on two devices")
        backend.waits += _makes_host_wait(operator, launch.tensors)
        if backend.capturing:
            backend.captured.append(operator)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return launch.run()


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_dispatch, "PrivateUse1")
# For these, torch has a default of its own that expects a real backend.
for _each in (aten.copy_, aten.convolution, aten.convolution_backward, aten.native_layer_norm):
    _kernels.impl(_each.default, lambda *a, op=_each.default, **k: _dispatch(op, *a, **k), "PrivateUse1")
