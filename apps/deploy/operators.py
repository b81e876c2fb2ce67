"""The app's operators, which run the stages of a `Predictor` and the DICOM reader and writer of `medseg predict`.

The SDK's series reader swaps the spacings of non-square pixels, ignores a missing slice, and casts every slice to the
first one's data type. Its bundle operator prefers a stale `model.ts` to `model.pt`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Fragment, Operator, OperatorSpec

from medseg_networks import MedsegError, Predictor
from medseg_networks.datasets.case import Case
from medseg_networks.errors import unwrap_user_errors


@dataclass(frozen=True)
class Message:
    """One series on its way through the app. Holoscan would convert a bare dictionary's tensors."""

    sample: dict[str, Any]


class SeriesSource(Operator):
    """Emits each series, unread, as a `case`."""

    def __init__(self, fragment: Fragment, cases: Sequence[Case]) -> None:
        self._cases = iter(cases)
        super().__init__(fragment, CountCondition(fragment, len(cases)), name="source")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("case")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(Message(next(self._cases).to_sample()), "case")


class SegmentationOperator(Operator):
    """Reads and segments a `case`, and emits its `prediction`. A rejected series is appended to `failures`."""

    def __init__(self, fragment: Fragment, predictor: Predictor, failures: list[str]) -> None:
        self._predictor = predictor
        self._failures = failures
        super().__init__(fragment, name="segmentation")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("case")
        spec.output("prediction")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        try:
            with unwrap_user_errors():
                sample = self._predictor.preprocess(op_input.receive("case").sample)
                sample = self._predictor.postprocess(self._predictor.infer(sample))
        except MedsegError as error:
            self._failures.append(str(error))
        else:
            op_output.emit(Message(sample), "prediction")


class SegWriter(Operator):
    """Passes each `prediction` to the transform that writes its DICOM SEG files."""

    def __init__(self, fragment: Fragment, write_prediction: Callable[[Any], object]) -> None:
        self._write_prediction = write_prediction
        super().__init__(fragment, name="writer")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("prediction")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        self._write_prediction(op_input.receive("prediction").sample)
