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


def _sample(module: Any) -> str:
    length = 300 if module.text_vocabulary.unit == "characters" else 60
    try:
        return generate(module, length=length, temperature=0.8, seed=0)
    except FloatingPointError as error:  # training may yet come back from this
        return f"No sample: {error}."


class Reports(Callback):
    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        for writer in () if trainer.sanity_checking else tensorboard_writers(trainer):
            if module.text_vocabulary is not None:
                writer.add_text("sample", literally(_sample(module)), trainer.global_step)
            if (counts := module.evaluation.confusion) is not None:
                image = figures.confusion(counts.numpy(), module.task.labels)
                writer.add_image("val/confusion", image, trainer.global_step, dataformats="HWC")
