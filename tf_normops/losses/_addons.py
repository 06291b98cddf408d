"""Lets Keras load the losses under the names that TensorFlow Addons saved them by."""

import keras

from tf_normops._types import Config
from tf_normops.losses._base import BatchLoss, Loss


def register_as_addons(cls: type[Loss]) -> None:
    # Addons recorded "none" for a loss that it had reduced itself. Here that would keep the loss
    # from being divided by the replicas.
    defaults = ("auto", "none") if issubclass(cls, BatchLoss) else ("auto",)

    def from_config(config: Config) -> Loss:
        if config.get("reduction") in defaults:
            config = {key: value for key, value in config.items() if key != "reduction"}
        return cls.from_config(config)

    recorded = type(cls.__name__, (cls,), {"from_config": staticmethod(from_config)})
    for item in (recorded, cls._function):
        keras.saving.get_custom_objects().setdefault(f"Addons>{item.__name__}", item)
