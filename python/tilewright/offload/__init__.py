"""Train in a fraction of the activation memory, by moving saved activations out and back.

offloader = Offloader(budget="256MiB")
with offloader:
    loss = model(batch)
loss.backward()
"""

from tilewright import _core
from tilewright.offload._attach import Attachment
from tilewright.offload._fit import Fit
from tilewright.offload._offloader import Offloader
from tilewright.offload._plan import plan

Activation = _core.offload.Activation
Decision = _core.offload.Decision
FitReport = _core.offload.FitReport
Plan = _core.offload.Plan
Report = _core.offload.Report
SavedTensor = _core.offload.SavedTensor

__all__ = [
    "Activation",
    "Attachment",
    "Decision",
    "Fit",
    "FitReport",
    "Offloader",
    "Plan",
    "Report",
    "SavedTensor",
    "plan",
]
