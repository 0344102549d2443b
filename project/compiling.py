"""`torch.compile` as a speed-up only: where it fails, the function runs uncompiled."""

import logging
from collections.abc import Callable
from typing import Any

import torch

log = logging.getLogger(__name__)

_DYNAMO_SETTINGS = {
    "recompile_limit": 32,  # progressive resizing needs a graph for each size
    "fail_on_recompile_limit_hit": True,  # or some shapes would run uncompiled, on some ranks, without a word
    "optimize_ddp": False,  # which would cut the graph at each of DDP's buckets
}
# Inductor's fusion of reductions along different axes fails an assertion of its own on view synthesis.
_INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}

_failure_reported = False


class Compiled:
    """Calls `function` compiled until that fails once, and uncompiled from then on. `failure` then has the reason."""

    def __init__(self, function: Callable[..., Any], mode: str = "default", dynamic: bool | None = False) -> None:
        self.function, self.mode, self.dynamic = function, mode, dynamic
        self.failure: str | None = None
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.failure:
            return self.function(*args, **kwargs)
        try:
            return self._call_compiled(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The compiler's stages and the programs they start raise many types.
            cause = getattr(error, "inner_exception", error)  # dynamo wraps a backend's error
            failure = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}"
        # If the function itself is at fault, this raises its own error, and the compiler is not blamed.
        result = self.function(*args, **kwargs)
        self.failure = failure
        report_failure(failure)
        return result

    def _call_compiled(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(self.function, dynamic=self.dynamic, options=_options(self.mode))
        # The backward pass is compiled with the forward pass, since nothing could catch its failure later.
        with (
            torch._dynamo.config.patch(_DYNAMO_SETTINGS),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return self._compiled(*args, **kwargs)


def compiled(function: Callable[..., Any], dynamic: bool | None = False) -> Compiled:
    return Compiled(function, dynamic=dynamic)


def report_failure(reason: str) -> None:
    """Warn once a run: a missing C compiler, say, fails every function in turn."""
    global _failure_reported
    if not _failure_reported:
        log.warning("Compilation failed (%s), so the run goes on without it, more slowly.", reason)
    _failure_reported = True


def forget_failures() -> None:
    global _failure_reported
    _failure_reported = False


def _options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options, list_options

    known = set(list_options())
    return list_mode_options(mode) | {name: value for name, value in _INDUCTOR_OPTIONS.items() if name in known}
