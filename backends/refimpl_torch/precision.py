"""Full-precision products, convolutions and RNNs, whatever the program has switched on.

torch's TF32 and bfloat16 switches form a tree: one for everything, one for each library, and one
for each of its operations. A switch that is unset reads as its parent. Two older switches, for
products and for cuDNN, overwrite some of these when set, and raise when read if they disagree.

In torch 2.13 cuDNN's operations start in a state that no setter brings back: TF32 unless a parent
is set. So they are switched off through their parent, and the older switch is then left alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

# The public attributes will not do: `torch.backends.mkldnn.fp32_precision` sets the wrong switch.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_LIBRARIES = ("cuda", "mkldnn")
_PARENTS_FIRST = [(name, op) for op in ("all", "matmul", "conv", "rnn") for name in _LIBRARIES]
_CUDNN = {("cuda", "conv"), ("cuda", "rnn")}


class _Switches:
    """They are global, so the last thread out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()
        self._cudnn_was_on = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._cudnn_was_on = _get("cuda", "conv") == _get("cuda", "rnn") == "tf32"
            self._switch_off()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def mend_older_cudnn_switch(self) -> bool:
        """Whether that was needed. cuDNN's operations come back set to TF32, not inheriting it."""
        with self._lock:
            return self._cudnn_was_on and self._older_cudnn_switch_off()

    def _switch_off(self) -> None:
        if torch.compiler.is_dynamo_compiling():  # as a decorator, this would import the compiler
            torch.compiler.disable(self._switch_off)()
            return
        if not self._users:  # a compilation meanwhile would pin this one to what it inherits
            self._undo.callback(_set, "cuda", "matmul", _own_value("cuda", "matmul"))
        changed = set()
        for switch in _PARENTS_FIRST:
            if _get(*switch) != "ieee":
                self._undo.callback(_set, *switch, _own_value(*switch))
                _set(*switch, "ieee")
                changed.add(switch)
        if changed >= _CUDNN:
            self._older_cudnn_switch_off()
        if (older := torch.get_float32_matmul_precision()) != "highest":
            for library in _LIBRARIES:
                self._undo.callback(_set, library, "matmul", _own_value(library, "matmul"))
            self._undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        if torch._C._get_onednn_allow_tf32():  # Intel's GPUs, outside the tree
            self._undo.callback(torch._C._set_onednn_allow_tf32, True)
            torch._C._set_onednn_allow_tf32(False)

    def _older_cudnn_switch_off(self) -> bool:
        try:
            return torch._C._get_cudnn_allow_tf32()
        except RuntimeError:  # it is on, and the operations are off
            self._undo.callback(torch._C._set_cudnn_allow_tf32, True)
            torch._C._set_cudnn_allow_tf32(False)
            return True


def _own_value(library: str, op: str) -> str:
    """What a switch is set to, which shows only while those above it are unset."""
    value: str = _get(library, op)
    parent = ("generic" if op == "all" else library, "all")
    if library == "generic" or value == "none" or value != _get(*parent):
        return value
    root, above = _get("generic", "all"), _own_value(*parent)
    _set("generic", "all", "none")
    _set(*parent, "none")
    value = _get(library, op)
    _set(*parent, above)
    _set("generic", "all", root)
    return value


_switches = _Switches()


@contextmanager
def full_precision() -> Iterator[None]:
    with _switches, ExitStack() as stack:
        for device_type in ("cpu", "cuda", "xpu", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def coarse_dtype(x: torch.Tensor) -> torch.dtype | None:
    """bfloat16 where the device has instructions for it. Elsewhere torch emulates it, slowly."""
    if x.device.type == "cuda":
        native = torch.cuda.get_device_capability(x.device) >= (8, 0)
    else:  # the function is private, and torch reaches the instructions through oneDNN
        native = bool(
            x.device.type == "cpu"
            and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
            and torch.backends.mkldnn.is_available()
            and torch.backends.mkldnn.enabled
        )
    return torch.bfloat16 if native else None


def allowing_cudnn_flags(forward: Callable[[], T]) -> T:
    """Run a caller's model inside `full_precision`, again if it trips on the older cuDNN switch.

    `cudnn.flags` reads that switch, and itself ends the state that mending it would lose.
    """
    try:
        return forward()
    except RuntimeError as error:
        if "allow_tf32" not in str(error) or not _switches.mend_older_cudnn_switch():
            raise
    return forward()
