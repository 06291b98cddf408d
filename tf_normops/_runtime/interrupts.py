"""Python's side of cc/kernels/interrupt.h, which lets Ctrl-C stop a long op."""

import ctypes
import signal
import sys
import threading
import time


@ctypes.CFUNCTYPE(ctypes.c_bool)
def _interrupt_would_raise() -> bool:
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return False
    # The interrupt will strike while TensorFlow builds its error for the cancelled op. Before
    # Python 3.12, pybind11 turns that into a RuntimeError, so there the interrupt is made to strike
    # again.
    waiting_in = sys._current_frames()[threading.main_thread().ident or 0].f_code.co_name
    if sys.version_info < (3, 12) and waiting_in.startswith(("quick_execute", "normops_")):
        api = ctypes.pythonapi
        api.Py_AddPendingCall(api.PyErr_SetInterruptEx, ctypes.c_void_p(signal.SIGINT))
    return True


def let_one_strike() -> None:
    """Python notices that second interrupt only at a call."""
    time.sleep(0)


def enable(library: ctypes.CDLL) -> None:
    library.tf_normops_stop_on_interrupt(_interrupt_would_raise)
