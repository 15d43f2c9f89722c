"""Runs stages one after another in this process, with the Runner's own boundaries between them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.pipeline._auto.model_stage import ModelStage
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.stage import StageModule, one_number
from tilewright.pipeline._runner.stage_graph import Boundary, StageGraph, values_of


class Message:
    """What a stage passes to the next."""

    def __init__(self, boundary: Boundary | None = None, tensors: Sequence[Tensor] = ()) -> None:
        self.boundary, self.tensors = boundary or Boundary(), tensors

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)


class ForwardPass:
    """One microbatch in one stage, ready for `graph`'s backward passes."""

    def __init__(self, stage: ModelStage, received: Message, batch: Batch) -> None:
        split = stage.split_model
        self.graph, self.sent = StageGraph(split.device), Message()
        copies = [each.clone() for each in received.tensors]
        arguments = self.graph.make_inputs(received.boundary, copies)
        output = StageModule(stage.first_layer, stage, None)(arguments, batch)
        self.results: Any = None  # of the last stage: the model's output, and the loss
        if stage.is_last:
            loss = one_number(split.loss(output, batch.target))
            stage.mark_time()
            self.results = output, loss
            self.graph.set_loss(loss, 1.0)
        else:
            values = values_of(output, stage.first_layer, split.device)
            boundary = Boundary.of(values)
            self.sent = Message(boundary, self.graph.set_outputs(boundary, values))
