"""Reading the pickles that the published sets come as, without letting one run code."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

from project.errors import UserError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_ALLOWED = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),  # how old protocols spell bytes
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
}


class _Record:
    """Stands in for the original's `Corpus` and `Dictionary`, of which only the attributes matter."""


class _Refused(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in ("Corpus", "Dictionary"):
            return _Record
        if (allowed := (module.replace("numpy.core", "numpy._core"), name)) not in _ALLOWED:
            raise _Refused(f"{module}.{name}")
        return super().find_class(*allowed)


def read_pickle(path: Path) -> Any:
    """Read plain values from a pickle, also one of Python 2, or from either format of `torch.save`."""

    def load(file: IO[bytes]) -> Any:
        return _Unpickler(file, encoding="latin1").load()

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return load(archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))
        with path.open("rb") as file:
            value = load(file)
            if isinstance(value, int) and value == _TORCH_MAGIC:
                _version, _machine, value = load(file), load(file), load(file)
            return value
    except _Refused as error:
        raise UserError(
            f"{path} names {error}, which no file of its kind needs, so it was not run. Get it again from its authors."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is cut short, damaged, or not a pickle of plain values. Copy it again.") from error
