from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision


@GradientClipper.register("monitor")
class MonitorClipper(GradientClipper):
    """
    Measures and reports, and changes no finite gradient. `allennlp clip-report` suggests a
    threshold from such a run.

    ```jsonnet
    gradient_clipper: { type: 'monitor' }
    ```
    """

    def clip(self, gradients: Gradients) -> Decision:
        return Decision()
