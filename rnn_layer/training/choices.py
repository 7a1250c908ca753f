"""The options that a user leaves alone, from the task and the amount of data.

docs/training.md has the same rule as a table.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rnn_layer.training.objectives import RunningText
from rnn_layer.training.task import Amount, Task
from rnn_layer.training.vocabulary import TextVocabulary, WordParts

FEWEST_STEPS, MOST_STEPS, ENDLESS_STEPS = 300, 10_000, 2000
LEAST_DECAY, MOST_DECAY = 0.01, 0.5
ADAMW_RATE = 0.003  # on the recurrent weights, it is unstable at Muon's rates
SMALL_TEXT = 250_000  # tokens


class Recipe(NamedTuple):
    """All but the first field are `SequenceModel`'s options."""

    pace: int  # the run's steps, over the square root of an epoch's batches
    hidden_size: int
    nonlinearity: str
    learning_rate: float
    weight_decay: float
    bidirectional: bool = False
    pooling: str = "last"
    dropout: float = 0.0
    weight_dropout: float = 0.0
    tie_weights: bool = False
    recurrent_init: str = "orthogonal"
    optimizer: str = "muon"


OPTIONS = Recipe._fields[1:]
_PLAIN = {"bidirectional": False, "pooling": "last", "dropout": 0.0, "tie_weights": False}


def _recipe(task: Task, amount: Amount) -> Recipe:
    def decay(strength: float) -> float:
        """The less there is to learn from, the more."""
        return min(max(strength / math.sqrt(amount.targets), LEAST_DECAY), MOST_DECAY)

    if isinstance(task.inputs, TextVocabulary) and isinstance(task.objective, RunningText):
        text = Recipe(90, 256, "relu", 0.015, decay(50), recurrent_init="uniform")
        if task.inputs.unit == "words":
            text = text._replace(learning_rate=0.007, dropout=0.3, tie_weights=True)
        return text._replace(weight_dropout=0.15) if amount.targets < SMALL_TEXT else text
    if math.isinf(amount.targets):
        return Recipe(0, 128, "tanh", 0.003, LEAST_DECAY)
    if isinstance(task.inputs, WordParts):
        return Recipe(120, 128, "relu", 0.005, decay(40), bidirectional=True, dropout=0.3)
    if task.objective.target == "sequence":
        return Recipe(200, 128, "tanh", 0.005, decay(15), True, "max", dropout=0.2)
    return Recipe(60, 64, "tanh", 0.005, decay(12))


def for_model(task: Task, amount: Amount, given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each of OPTIONS that is None in `given`, and that goes with the rest."""
    choices = _recipe(task, amount)._asdict()
    share = min(1, (given["hidden_size"] or math.inf) / choices["hidden_size"])
    for name in "weight_decay", "dropout", "weight_dropout":  # a smaller network overfits less
        choices[name] = round(share * choices[name], 2)
    if given["segment"] is not None:
        choices |= _PLAIN
    if given["optimizer"] == "adamw":
        choices["learning_rate"] = ADAMW_RATE
    if given["embedding_size"] is not None:  # tied weights need the two sizes to be equal
        choices["tie_weights"] = False
        if given["tie_weights"]:
            choices["hidden_size"] = given["embedding_size"]
    return {name: choices[name] for name in OPTIONS if given[name] is None}


def steps(task: Task, amount: Amount) -> int:
    """More data gets more steps, and fewer epochs."""
    if math.isinf(amount.batches):
        return ENDLESS_STEPS
    wanted = _recipe(task, amount).pace * math.sqrt(amount.batches)
    return min(max(100 * round(wanted / 100), FEWEST_STEPS), MOST_STEPS)


def steps_between_validations(steps: int) -> int:
    return min(max(steps // 4, 50), 500)
