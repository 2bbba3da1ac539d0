"""Importing this, before torch, installs the cards. It has the Python half of `torch.cuda`."""

import ctypes
import inspect
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.simulator import build

if "torch" in sys.modules:
    raise ImportError("The simulated card must be imported before torch.")
library = ctypes.CDLL(build.device_library())

import torch  # noqa: E402

import corehooks.ops  # noqa: E402

CARDS = 2
PINNED = CARDS  # Its memory is counted as if it were one more card.
PROPERTIES = SimpleNamespace(total_memory=2**34, multi_processor_count=1)  # For DataParallel.
for name in ("bytes_in_use", "peak_bytes", "synchronizations", "streams_made"):
    getattr(library, f"simulated_{name}").restype = ctypes.c_int64
for name in ("is_capturing", "synchronizing_is_forbidden"):
    getattr(library, f"simulated_{name}").restype = ctypes.c_bool
library.simulated_end_capture.restype = ctypes.c_void_p

synchronizations = library.simulated_synchronizations
streams_made = library.simulated_streams_made


def pinned_bytes():
    return library.simulated_bytes_in_use(PINNED)


@contextmanager
def free_memory(size):
    """The current card runs out of memory after so many more bytes."""
    card = library.simulated_current_card()
    library.simulated_set_limit(card, ctypes.c_size_t(library.simulated_bytes_in_use(card) + size))
    try:
        yield
    finally:
        library.simulated_set_limit(card, ctypes.c_size_t(-1))


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return library.simulated_current_card() if index is None else index


class Event(torch.Event):
    def __new__(cls, blocking=False):
        return super().__new__(cls, "cuda")


class Stream(torch.Stream):
    def __new__(cls, device=None, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


def current_stream(device=None):
    found = torch.accelerator.current_stream(index_of(device))
    names = ("stream_id", "device_index", "device_type")
    return Stream(**{name: getattr(found, name) for name in names})


class CUDAGraph:
    def replay(self):
        library.simulated_replay(self.work)


@contextmanager
def graph(captured):
    library.simulated_begin_capture()
    try:
        yield
    finally:
        captured.work = ctypes.c_void_p(library.simulated_end_capture())


@contextmanager
def on_card(device):
    previous = index_of()
    library.simulated_set_card(index_of(device))
    try:
        yield
    finally:
        library.simulated_set_card(previous)


def set_sync_debug_mode(mode):
    library.simulated_forbid_synchronizing({"default": 0, 0: 0, "error": 1, 2: 1}[mode])


SIMULATED = {
    "CUDAGraph": CUDAGraph,
    "Event": Event,
    "Stream": Stream,
    "_lazy_init": lambda: None,
    "current_device": index_of,
    "current_stream": current_stream,
    "device": on_card,
    "device_count": lambda: CARDS,
    "get_device_name": lambda device=None: "A simulated card",
    "get_device_properties": lambda device=None: PROPERTIES,
    "get_sync_debug_mode": lambda: 2 * library.simulated_synchronizing_is_forbidden(),
    "graph": graph,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": library.simulated_is_capturing,
    "is_initialized": lambda: True,
    "max_memory_allocated": lambda device=None: library.simulated_peak_bytes(index_of(device)),
    "mem_get_info": lambda device=None: (PROPERTIES.total_memory,) * 2,
    "memory_allocated": lambda device=None: library.simulated_bytes_in_use(index_of(device)),
    "reset_peak_memory_stats": lambda device=None: library.simulated_reset_peak(index_of(device)),
    "set_device": lambda device: library.simulated_set_card(index_of(device)),
    "set_sync_debug_mode": set_sync_debug_mode,
    "stream": lambda stream: stream,  # torch.Stream is a context manager itself.
    "synchronize": lambda device=None: torch.accelerator.synchronize(index_of(device)),
    # The cards draw from the CPU's generator.
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "manual_seed_all": lambda seed: None,
}


def refusing(name):
    def refuse(*arguments, **keywords):
        raise NotImplementedError(f"The simulated card has no torch.cuda.{name}.")

    return refuse


def install_torch_cuda():
    for name in torch.cuda.__all__:
        if inspect.isfunction(vars(torch.cuda).get(name)):
            setattr(torch.cuda, name, refusing(name))
    vars(torch.cuda).update(SIMULATED)
    torch.backends.mkldnn.enabled = False  # oneDNN's CPU kernels cannot free a card's memory.


def install_storages():
    """A CPU build of torch has no code to copy or resize a storage on a card."""
    resize_on_the_cpu = torch.UntypedStorage.resize_

    def copied(storage, device):
        view = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return view.to(device, copy=True).untyped_storage()

    def moved(storage, *, device, non_blocking=False):
        return storage if storage.device == torch.device(device) else copied(storage, device)

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_the_cpu(storage, size)
        library.simulated_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def restored(storage, location):
        return copied(storage, location) if location.startswith("cuda") else None

    torch.UntypedStorage.clone = lambda storage: copied(storage, storage.device)
    torch.UntypedStorage.cpu = lambda storage: moved(storage, device="cpu")
    torch.UntypedStorage.to, torch.UntypedStorage.resize_ = moved, resize
    torch.serialization.register_package(1, lambda storage: None, restored)


library.simulated_install()
install_torch_cuda()
install_storages()
# A call relabels its tensors while it runs, which a thread for each card would see.
torch.autograd.set_multithreading_enabled(False)
corehooks.ops.__path__.insert(0, str(build.kernel_folder()))
