"""What the programs print: the project's messages once each, no library chatter, and mistakes without a traceback."""

import atexit
import errno
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from project.errors import SharedError, Stopped, UserError

log = logging.getLogger("project")

# Lightning's advice on things that the engine does on purpose, and deprecations that libraries cause in each other.
_NOISE = (
    r".*module\(s\) in eval mode at the start of training",
    r".*is smaller than the logging interval",
    r".*Total length of `.*` across ranks is zero",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    r".*Precision .* is not supported by the model summary",
    r".*Grad strides do not match bucket view strides",
    r"SWA is currently only supported every epoch",  # said of the scheduler that it replaces
    r".*GPU available but not used",
    r"\s*Online softmax is disabled",  # inductor's note on a choice of its own
    r".*AccumulateGrad node's stream does not match",  # Lightning builds DDP on a side stream
    r".*TensorFloat32 tensor cores",  # what is left in float32 is meant to be exact
)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.capitalize()}: "
        stream = sys.stderr if prefix else sys.stdout
        tqdm.write((prefix + record.getMessage()).encode(errors="backslashreplace").decode(), stream)
        stream.flush()


def is_first_rank() -> bool:
    """Whether this is its machine's first rank, going by what launchers put in the environment."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def show_messages() -> None:
    if not any(isinstance(handler, _Console) for handler in log.handlers):
        handler = _Console()
        handler.addFilter(lambda record: is_first_rank() or record.levelno >= logging.ERROR)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


def quieten_libraries() -> None:
    """Call this after importing Lightning, which sets its own levels."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("callbacks.model_summary", "profilers"):  # these speak only when asked to
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)


def imports_done() -> None:
    """A program calls this once it has imported Lightning."""
    quieten_libraries()
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


@contextmanager
def program() -> Iterator[None]:
    """Surround a program's work.

    Garbage collection pauses until `imports_done`, and then passes over what the libraries made. Scanning those objects
    again and again, as they are imported and at exit, would take a third of a short command's time.
    """
    show_messages()
    if "lightning" not in sys.modules:
        gc.disable()
        atexit.register(_silence_teardown)  # it runs after the exit handlers of libraries that are imported later
    try:
        yield
    except (SharedError, Stopped) as error:
        if not is_first_rank() and "TORCHELASTIC_RUN_ID" not in os.environ:
            # The first rank reports. If this one failed sooner, Lightning would kill that one before it could.
            sys.exit(0)
        if isinstance(error, Stopped):
            raise
        _fail(error)
    except UserError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        _fail(f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(
            f"Cannot write {error.filename or 'a file'}: {error.strerror}. Free some space, and run the command again."
        )
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        _fail(
            "Out of memory. Lower data.batch_size (trainer.accumulate_grad_batches makes up for it), "
            "data.val_batch_size or data.image_size; in predict, lower --batch-size."
        )
    finally:
        gc.enable()


def _silence_teardown() -> None:
    """Triton's bindings list the objects that were never collected as leaks, when the interpreter ends."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _fail(message: object) -> None:
    log.error("%s", message)
    sys.exit(2)
