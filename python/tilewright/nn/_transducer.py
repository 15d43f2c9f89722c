"""The transducer losses as modules."""

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright._torch import Tensor, torch
from tilewright.ops._blocks import workspace_bytes, workspace_text
from tilewright.ops._output_layer import linear_parameters
from tilewright.ops._transducer import arguments, called_layer
from tilewright.ops._transducer.joint import check_options
from tilewright.ops._transducer.lattice import LossOptions, Transcripts


class _WithOptions(torch.nn.Module):
    """Holds a function's keyword arguments as attributes, which may be changed between calls."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        arguments.check_reduction(options["reduction"])
        self._names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        """The keyword arguments for this call. Evaluation turns dropout and omega off."""
        off = () if self.training else ("dropout", "omega")
        return {name: getattr(self, name) for name in self._names if name not in off}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)


class RNNTLoss(_WithOptions):
    """As torchaudio.transforms.RNNTLoss, computed by `ops.rnnt_loss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
    ) -> None:
        super().__init__(
            blank=blank,
            clamp=clamp,
            reduction=reduction,
            fused_log_softmax=fused_log_softmax,
            fastemit_lambda=fastemit_lambda,
        )

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        return ops.rnnt_loss(logits, targets, logit_lengths, target_lengths, **self._options())


class TDTLoss(_WithOptions):
    """`ops.tdt_loss` as a module. `omega` is off in `eval()`."""

    def __init__(
        self,
        durations: Sequence[int],
        *,
        blank: int = -1,
        sigma: float = 0.0,
        omega: float = 0.0,
        clamp: float = -1.0,
        reduction: str = "mean",
        fastemit_lambda: float = 0.0,
    ) -> None:
        arguments.check_probability("omega", omega)
        super().__init__(
            durations=arguments.tdt_durations(durations),
            blank=blank,
            sigma=sigma,
            omega=omega,
            clamp=clamp,
            reduction=reduction,
            fastemit_lambda=fastemit_lambda,
        )

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        return ops.tdt_loss(logits, targets, logit_lengths, target_lengths, **self._options())


class MultiblankRNNTLoss(_WithOptions):
    """`ops.multiblank_rnnt_loss` as a module."""

    def __init__(
        self,
        big_blank_durations: Sequence[int],
        *,
        blank: int = -1,
        sigma: float = 0.0,
        clamp: float = -1.0,
        reduction: str = "mean",
        fastemit_lambda: float = 0.0,
    ) -> None:
        super().__init__(
            big_blank_durations=arguments.listed("big_blank_durations", big_blank_durations),
            blank=blank,
            sigma=sigma,
            clamp=clamp,
            reduction=reduction,
            fastemit_lambda=fastemit_lambda,
        )

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        batch = (logits, targets, logit_lengths, target_lengths)
        return ops.multiblank_rnnt_loss(*batch, **self._options())


class TransducerJoint(_WithOptions):
    """A joint network whose forward is its loss, computed by `ops.joint_rnnt_loss`.

    `num_classes` counts the blank. The linear layer `output` has that many outputs, and then one
    for each of `durations`. Dropout and `omega` are off in `eval()`.

    If `output` is more than a linear map, as with an adapter or a hook, it is called on a block of
    cells at a time.
    """

    activation: str
    dropout: float
    _outputs = 1  # the default for modules that an earlier release pickled

    def __init__(
        self,
        hidden_size: int,
        num_classes: int,
        *,
        bias: bool = True,
        activation: str = "relu",
        dropout: float = 0.0,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fastemit_lambda: float = 0.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
        omega: float = 0.0,
        skip_below: float = 1e-8,
        workspace: int | str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_options(activation, dropout, omega, skip_below, durations)
        frames = arguments.optional_durations(durations)
        outputs = num_classes + len(frames)
        loss = LossOptions("TransducerJoint", blank, frames, [], sigma, fastemit_lambda, clamp)
        loss.checked(outputs)
        workspace_bytes(workspace_text(workspace))
        super().__init__(
            activation=activation,
            dropout=dropout,
            blank=blank,
            clamp=clamp,
            reduction=reduction,
            fastemit_lambda=fastemit_lambda,
            durations=frames or None,
            sigma=sigma,
            omega=omega,
            skip_below=skip_below,
            workspace=workspace,
        )
        self.output = torch.nn.Linear(hidden_size, outputs, bias, device, dtype)
        self._outputs = outputs

    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
    ) -> Tensor:
        transcripts, options = Transcripts(targets, logit_lengths, target_lengths), self._options()
        if parameters := linear_parameters(self.output):
            return ops.joint_rnnt_loss(encoder, predictor, *parameters, *transcripts, **options)
        return called_layer.loss(self._network(encoder, predictor), transcripts, **options)

    def align(
        self,
        encoder: Tensor,
        predictor: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each label's frame on the best path, and that path's score: `ops.joint_rnnt_align`."""
        transcripts = Transcripts(targets, logit_lengths, target_lengths)
        names = ("activation", "blank", "durations", "sigma", "workspace")
        options = {name: getattr(self, name) for name in names}
        if parameters := linear_parameters(self.output):
            return ops.joint_rnnt_align(encoder, predictor, *parameters, *transcripts, **options)
        return called_layer.align(self._network(encoder, predictor), transcripts, **options)

    def logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """The logits of states that broadcast together, in plain PyTorch, for decoding."""
        hidden = getattr(torch, self.activation)(encoder + predictor)
        logits: Tensor = self.output(torch.dropout(hidden, self.dropout, self.training))
        return logits

    def _network(self, encoder: Tensor, predictor: Tensor) -> called_layer.CalledNetwork:
        classes = getattr(self.output, "out_features", 0) or self._outputs
        return called_layer.CalledNetwork(encoder, predictor, self.output, classes)
