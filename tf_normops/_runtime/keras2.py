"""Notices Keras 2 (`tf_keras`) calling one of our Keras 3 classes.

It takes such an object for a plain function, and so drops sample weights and never trains the
object's own weights. Nothing in the call says so; only the caller's module does.
"""

import sys
import traceback


def called_from_keras2(module: str) -> bool:
    """Whether this module of `tf_keras.src` is on the stack."""
    name = f"tf_keras.src.{module}"
    return name in sys.modules and any(
        frame.f_globals.get("__name__") == name for frame, _ in traceback.walk_stack(None)
    )
