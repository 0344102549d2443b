"""Reading pickles, which checkpoints and published data sets come as, without letting one run code."""

import pickle
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from project.errors import UserError
from project.files import PathLike

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_ALLOWED = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),  # how old protocols spell bytes
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
}
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _Record:
    """Stands in for a class of another program, of which only the attributes matter."""


class _View(NamedTuple):
    """A tensor's place in its storage. A pickle could call the methods of a real tensor."""

    storage: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Refused(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], records: Collection[str] = (), tensors: bool = False) -> None:
        super().__init__(file, encoding="latin1")
        self.records, self.tensors = records, tensors
        self.dtypes: dict[str, torch.dtype] = {}  # by storage

    def find_class(self, module: str, name: str) -> Any:
        if name in self.records:
            return _Record
        if self.tensors and module in ("torch", "torch.cuda", "torch._utils"):
            if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda *arguments: _View(*arguments[:4])
            if name == "_rebuild_parameter":
                return lambda view, *_: view
        if (allowed := (module.replace("numpy.core", "numpy._core"), name)) not in _ALLOWED:
            raise _Refused(f"{module}.{name}")
        return super().find_class(*allowed)

    def persistent_load(self, identity: Any) -> str:
        _, dtype, storage, _device, _count, part = identity
        if part is not None:
            raise _Refused("a part of a storage")
        self.dtypes[storage] = dtype
        return storage


def read_tensors(path: PathLike, what: str = "a PyTorch file", lazily: bool = False) -> Any:
    """Load tensors and plain values. A file that holds anything else is refused unrun.

    lazily: map the file into memory, so that only the tensors that are used are read. Copy those that are kept.
    """
    if not Path(path).is_file():
        raise UserError(f"The file {path} does not exist.")
    try:
        if zipfile.is_zipfile(path):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
        return read_pickle(Path(path))
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise UserError(
            f"{path} is not {what}: it is cut short, damaged, or holds more than tensors and plain values. "
            "Copy it again, or use another file."
        ) from error


def read_pickle(path: Path, records: Collection[str] = ()) -> Any:
    """Read plain values from a pickle, also one of Python 2, or from either format of `torch.save`.

    Tensors are read from the format before PyTorch 1.6, for which `torch.load` has no safe mode. Instances of the
    classes that `records` names keep only their attributes.
    """
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return _Unpickler(archive.open(name), records).load()
        with path.open("rb") as file:
            value = _Unpickler(file, records).load()
            return _read_old_torch(file, records) if isinstance(value, int) and value == _TORCH_MAGIC else value
    except _Refused as error:
        raise UserError(
            f"{path} names {error}, which no file of its kind needs, so it was not run. Get it again from its authors."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is cut short, damaged, or not a pickle of plain values. Copy it again.") from error


def _read_old_torch(file: Any, records: Collection[str]) -> Any:
    """Four pickles follow the magic number, and then each storage's length and values."""
    _version, _machine = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file, records, tensors=True)
    content, storages = unpickler.load(), {}
    for name in _Unpickler(file).load():
        storages[name] = values = torch.empty(int.from_bytes(file.read(8), "little"), dtype=unpickler.dtypes[name])
        if file.readinto(values.view(torch.uint8).numpy()) != values.nbytes:
            raise EOFError

    def tensor(view: _View) -> torch.Tensor:
        return storages[view.storage].as_strided(view.size, view.stride, view.offset)

    return apply_to_collection(content, _View, tensor) if storages else content
