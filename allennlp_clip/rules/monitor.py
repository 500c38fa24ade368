from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper


@GradientClipper.register("monitor")
class MonitorClipper(GradientClipper):
    """
    Measures and reports, and changes no finite gradient.

    ```jsonnet
    gradient_clipper: { type: 'monitor' }
    ```
    """

    may_skip = may_clip = False
    collapse_advice = None

    def get_needs(self) -> Needs:
        return Needs(other_parameters=False)

    def limits_global_norm(self) -> bool:
        return True

    def clip(self, gradients: Gradients) -> Decision:
        return Decision()
