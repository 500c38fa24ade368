"""Where a number that is not finite came from, in the step log and in words."""

from typing import Any, Dict, NamedTuple, Optional

CAUSES = {
    "input": "{module} was given input that is not finite. Look at the data, and at any code "
    "that runs outside the model's modules.",
    "weight": "{module} has a weight that is not finite. Go back to an earlier checkpoint.",
    "overflow": "{module} overflowed float16 in the {way} pass. Use bfloat16, or run that module "
    "in float32.",
    "code": "{module} turned finite numbers into ones that are not, in the {way} pass. Look there "
    "for huge values, or for a division by 0, or a root or a logarithm of 0 or less.",
    "loss": "the model's outputs were finite, and the loss made them NaN or infinite in the {way} "
    "pass. Look at the labels, and for a division by 0 or a logarithm of 0.",
    "weight_gradient": "the gradient of the weights of {module} is not finite, although that of "
    "every activation is. Look at how those weights are used, and at any penalty on them.",
}
"""The surest evidence comes first."""

KEYS = "nonfinite_module", "nonfinite_pass", "nonfinite_cause"


class Origin(NamedTuple):
    """The module, the pass and the cause of a value that is not finite."""

    module: str
    """The module's name in `named_modules()`, which is empty for the model itself."""
    way: str
    cause: str

    @classmethod
    def from_log(cls, line: Dict[str, Any]) -> Optional["Origin"]:
        """Reads it from a line of the step log, if it is there."""
        origin = cls(*(str(line.get(key)) for key in KEYS))
        return origin if origin.cause in CAUSES else None

    def as_logged(self) -> Dict[str, str]:
        """Returns its keys for the step log."""
        return dict(zip(KEYS, self))

    def __str__(self) -> str:
        module = f"the module {self.module!r}" if self.module else "the model"
        return CAUSES[self.cause].format(module=module, way=self.way)
