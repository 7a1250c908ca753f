"""What a person wants to see after each validation: a sample of text, or a confusion matrix."""

import textwrap
from typing import Any

from pytorch_lightning import Callback, Trainer

from rnn_layer.training import figures
from rnn_layer.training.monitor import tensorboard_writers
from rnn_layer.training.sampling import generate


def literally(text: str) -> str:
    """Markdown that shows the text as it is: an indented block, which nothing in it can close."""
    return textwrap.indent(text, "    ", lambda _: True)


class Reports(Callback):
    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        for writer in () if trainer.sanity_checking else tensorboard_writers(trainer):
            if module.task.source == "Text":
                length = 300 if module.task.coding["unit"] == "characters" else 60
                sample = generate(module, length=length, temperature=0.8, seed=0)
                writer.add_text("sample", literally(sample), trainer.global_step)
            if module.confusion is not None:
                image = figures.confusion(module.confusion.numpy(), module.task.labels)
                writer.add_image("val/confusion", image, trainer.global_step, dataformats="HWC")
