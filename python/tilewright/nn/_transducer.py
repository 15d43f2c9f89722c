"""The transducer losses as modules."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright import ops
from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright.ops._blocks import workspace_bytes, workspace_text
from tilewright.ops._output_layer import linear_parameters
from tilewright.ops._transducer import arguments, called_layer, greedy
from tilewright.ops._transducer.joint import ACTIVATIONS, check_options
from tilewright.ops._transducer.lattice import LossOptions, Transcripts

State = TypeVar("State")


class _WithOptions(torch.nn.Module):
    """Holds a function's keyword arguments as attributes, which may be changed between calls."""

    # Options that `repr` shows only if they are set. An earlier release's pickles lack them.
    _rare: tuple[str, ...] = ("delay_penalty",)
    delay_penalty = 0.0

    def __init__(self, **options: Any) -> None:
        super().__init__()
        arguments.check_reduction(options["reduction"])
        self._names = tuple(name for name in options if name not in self._rare)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        """The keyword arguments for this call. Evaluation turns dropout and omega off."""
        off = () if self.training else ("dropout", "omega")
        return {name: getattr(self, name) for name in self._names + self._rare if name not in off}

    def extra_repr(self) -> str:
        names = [*self._names, *(name for name in self._rare if getattr(self, name))]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class _Loss(_WithOptions):
    """A loss of logits. Its inputs go by torchaudio's names or by NeMo's."""

    def forward(
        self,
        logits: Tensor | None = None,
        targets: Tensor | None = None,
        logit_lengths: Tensor | None = None,
        target_lengths: Tensor | None = None,
        *,
        acts: Tensor | None = None,
        labels: Tensor | None = None,
        act_lens: Tensor | None = None,
        label_lens: Tensor | None = None,
    ) -> Tensor:
        return self._function()(
            _either("logits", logits, "acts", acts),
            _either("targets", targets, "labels", labels),
            _either("logit_lengths", logit_lengths, "act_lens", act_lens),
            _either("target_lengths", target_lengths, "label_lens", label_lens),
            **self._options(),
        )

    def _function(self) -> Callable[..., Tensor]:
        raise NotImplementedError


def _either(name: str, value: Tensor | None, alias: str, other: Tensor | None) -> Tensor:
    if value is not None and other is not None:
        raise ArgumentError(f"{name} and {alias} are the same input, so give only one")
    if (given := other if value is None else value) is None:
        raise ArgumentError(f"{name} is missing; NeMo's name for it, {alias}, works too")
    return given


class RNNTLoss(_Loss):
    """As torchaudio.transforms.RNNTLoss, computed by `ops.rnnt_loss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str | None = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__(
            blank=blank,
            clamp=clamp,
            reduction=reduction,
            fused_log_softmax=fused_log_softmax,
            fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty,
        )

    def _function(self) -> Callable[..., Tensor]:
        return ops.rnnt_loss


class TDTLoss(_Loss):
    """`ops.tdt_loss` as a module. `omega` is off in `eval()`."""

    def __init__(
        self,
        durations: Sequence[int],
        *,
        blank: int = -1,
        sigma: float = 0.0,
        omega: float = 0.0,
        clamp: float = -1.0,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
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
            delay_penalty=delay_penalty,
        )

    def _function(self) -> Callable[..., Tensor]:
        return ops.tdt_loss


class MultiblankRNNTLoss(_Loss):
    """`ops.multiblank_rnnt_loss` as a module."""

    def __init__(
        self,
        big_blank_durations: Sequence[int],
        *,
        blank: int = -1,
        sigma: float = 0.0,
        clamp: float = -1.0,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__(
            big_blank_durations=arguments.listed("big_blank_durations", big_blank_durations),
            blank=blank,
            sigma=sigma,
            clamp=clamp,
            reduction=reduction,
            fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty,
        )

    def _function(self) -> Callable[..., Tensor]:
        return ops.multiblank_rnnt_loss


class TransducerJoint(_WithOptions):
    """A joint network whose forward is its loss, computed by `ops.joint_rnnt_loss`.

    `num_classes` counts the blank and any big blanks. The linear layer `output` has that many
    outputs, and then one for each of `durations`. Dropout and `omega` are off in `eval()`.

    If `output` is more than a linear map, as with an adapter or a hook, it is called on a block of
    cells at a time.
    """

    activation: str
    dropout: float
    blank: int
    durations: Sequence[int] | None
    big_blank_durations: Sequence[int] | None = None
    _rare = ("delay_penalty", "big_blank_durations")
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
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        durations: Sequence[int] | None = None,
        big_blank_durations: Sequence[int] | None = None,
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
        big_blanks = arguments.listed("big_blank_durations", big_blank_durations)
        loss = LossOptions(
            "TransducerJoint", blank, frames, big_blanks, sigma, fastemit_lambda, clamp
        )
        loss._replace(delay_penalty=delay_penalty).checked(outputs)
        workspace_bytes(workspace_text(workspace))
        super().__init__(
            activation=activation,
            dropout=dropout,
            blank=blank,
            clamp=clamp,
            reduction=reduction,
            fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty,
            durations=frames or None,
            big_blank_durations=big_blanks or None,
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
        *,
        ranges: Tensor | None = None,
    ) -> Tensor:
        transcripts = Transcripts(targets, logit_lengths, target_lengths)
        options = {**self._options(), "ranges": ranges}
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
        *,
        ranges: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each label's frame on the best path, and that path's score: `ops.joint_rnnt_align`."""
        transcripts = Transcripts(targets, logit_lengths, target_lengths)
        names = ("activation", "blank", "durations", "big_blank_durations", "sigma", "workspace")
        options: dict[str, Any] = {
            "ranges": ranges,
            **{name: getattr(self, name) for name in names},
        }
        if parameters := linear_parameters(self.output):
            return ops.joint_rnnt_align(encoder, predictor, *parameters, *transcripts, **options)
        return called_layer.align(self._network(encoder, predictor), transcripts, **options)

    def decode(
        self,
        encoder: Tensor,
        logit_lengths: Tensor,
        step: Callable[[Tensor, State | None], tuple[Tensor, State]],
        state: State | None = None,
        *,
        max_symbols: int = 10,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Greedy decoding of a batch: the labels, each one's frame, and how many a sample has.

        `step(labels, state)` feeds the predictor one label for each sample, at first the blank. It
        returns the predictor's (B, H) output and its next state, which may be anything. After
        `max_symbols` labels in one frame, a sample moves on. Labels and frames are padded with -1.
        """
        arguments.check_choice("activation", self.activation, ACTIVATIONS)
        durations = arguments.optional_durations(self.durations)
        big_blanks = arguments.listed("big_blank_durations", self.big_blank_durations)
        options = LossOptions("TransducerJoint.decode", self.blank, durations, big_blanks, 0.0)
        network = greedy.Network(step, ACTIVATIONS[self.activation], self.output, self._classes())
        return greedy.decode(network, encoder, logit_lengths, state, options, max_symbols)

    def logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """The logits of states that broadcast together, in plain PyTorch, for decoding."""
        hidden = ACTIVATIONS[self.activation](encoder + predictor)
        logits: Tensor = self.output(torch.dropout(hidden, self.dropout, self.training))
        return logits

    def _network(self, encoder: Tensor, predictor: Tensor) -> called_layer.CalledNetwork:
        return called_layer.CalledNetwork(encoder, predictor, self.output, self._classes())

    def _classes(self) -> int:
        return getattr(self.output, "out_features", 0) or self._outputs
