"""The base of every rule: its settings, its state, and the methods that it may implement."""

from typing import Any, Dict, List, Optional, Sequence

from allennlp_clip.gradients import needs
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.gradients.setup import Layout, Setup
from allennlp_clip.gradients.step import PreparedParameters, StepGradients
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.registry import ConfigurationError, Params, Registrable
from allennlp_clip.results import ClipResult, Decision
from allennlp_clip.rules.config import blocks
from allennlp_clip.rules.config.run_settings import RunSettings
from allennlp_clip.rules.running import refusals, saving
from allennlp_clip.rules.running.runner import RuleRunner, every_rule
from allennlp_clip.storage import schema

_BARE_CALL = "a bare call to the clipper"


class GradientClipper(Registrable):
    """
    The base of every rule. Call it once per optimizer step, between the backward pass and the step.

    A rule that picks a limit for the norm subclasses `ThresholdClipper`. Any other rule
    subclasses this and implements `clip`. Whatever it keeps in the dict `state` is checkpointed.

    # Parameters

    on_nonfinite : `str`, optional (default = `"skip"`)
        `"skip"` or `"error"`. An overflow under a `GradScaler` is always a skip.
    max_consecutive_skips : `int`, optional (default = `50`)
        One more non-finite step in a row than this is an error.
    log_examples : `bool`, optional (default = `False`)
        Whether a spike's record has the text of its batch, and not only its place and its ids.
    log_parts_every : `int`, optional (default = `None`)
        How often the step log lists every part. `None` lets it choose.
    max_learning_rate : `float`, optional (default = `None`)
        A ceiling on the rate in force, whatever a scheduler or a checkpoint says.
    on_divergence : `str`, optional (default = `"warn"`)
        What to do when the run goes wrong: `"warn"`, `"stop"`, `"rollback"` or `"ignore"`.
    divergence_metric : `str`, optional (default = `"-loss"`)
        The metric that tells, after `+` if higher is better or `-` if lower is.
    log_activations_every : `int`, optional (default = `None`)
        How often the step log records each layer's activations, logits, gradient and update.
    max_attention_logit : `float`, optional (default = `None`)
        A head whose logits pass this has its query and key weights scaled down after the step.
    callbacks : `Sequence[Any]`, optional (default = `()`)
        Your own callbacks, each as a block or as a `Callback`. They run after the built-in ones.
    ignore_checks : `Sequence[str]`, optional (default = `()`)
        The codes of the checks for mistakes that are not to be run.
    """

    norm_type: float = 2.0

    may_skip = True
    """Whether `clip` can skip a step. If no rule can, none has to be ready to undo one."""

    collapse_advice: Optional[str] = "Check how the rule sets its threshold."
    """The fix for when the rule keeps almost nothing of most gradients. `None` never warns."""

    may_clip = True
    """Whether the rule itself ever reduces a gradient. The report asks."""

    limits_elements = False
    """Whether its threshold is on single elements, and not on a norm. The step log says so."""

    norms_for_a_part = 32
    """How many of the whole model's norms start off a part, whose own they only bound."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "clip" in vars(cls) and "may_skip" not in vars(cls):
            cls.may_skip = True  # What a parent declares is about the parent's `clip`.
        if "clip" in vars(cls) and "may_clip" not in vars(cls):
            cls.may_clip = True

    def __init__(
        self,
        *,
        on_nonfinite: str = "skip",
        max_consecutive_skips: int = 50,
        log_examples: bool = False,
        log_parts_every: Optional[int] = None,
        max_learning_rate: Optional[float] = None,
        on_divergence: str = "warn",
        divergence_metric: str = "-loss",
        log_activations_every: Optional[int] = None,
        max_attention_logit: Optional[float] = None,
        callbacks: Sequence[Any] = (),
        ignore_checks: Sequence[str] = (),
    ) -> None:
        self.run_settings = RunSettings(
            on_nonfinite,
            max_consecutive_skips,
            log_examples,
            log_parts_every,
            max_learning_rate,
            on_divergence,
            divergence_metric,
            log_activations_every,
            max_attention_logit,
            blocks.build_callbacks(callbacks),
            ignore_checks,
        )
        self.completed_steps = 0
        """The one count of steps. Only the outermost clipper keeps it."""
        if not hasattr(self, "state"):
            self.state: Dict[str, Any] = {}
        self.runner = RuleRunner(self)
        """Runs the rule on each step. The rule itself has no use for it."""

    @property
    def type_name(self) -> str:
        """The `type` that names this rule in a block."""
        return blocks.type_name(GradientClipper, type(self))

    @property
    def saves_itself(self) -> bool:
        """Whether the rule extends `state_dict`, and so may keep its history outside `state`."""
        return type(self).state_dict is not GradientClipper.state_dict

    @classmethod
    def from_config(cls, block: Any, **extras: Any) -> "GradientClipper":
        """Builds a clipper from a block, as a dict. `extras` go to any constructor that asks."""
        return (
            block if isinstance(block, cls) else blocks.parse(GradientClipper, cls, block, extras)
        )

    @classmethod
    def from_params(
        cls,
        params: Any,
        constructor_to_call: Any = None,
        constructor_to_inspect: Any = None,
        **extras: Any,
    ) -> Any:
        """Builds a clipper for AllenNLP's `FromParams`, through `from_config`."""
        return None if params is None else cls.from_config(params, **extras)

    @outside_compile
    def __call__(
        self,
        parameters: Any,
        optimizer: Any = None,
        scaler: Any = None,
        *,
        loss: Any = None,
        loss_scale: float = 1.0,
        process_group: Any = None,
    ) -> ClipResult:
        """
        Clips the gradients of `parameters` in place.

        # Parameters

        parameters :
            `model.named_parameters()`, or bare parameters.
        optimizer : optional
            One optimizer, or a list. Gradients that they do not own are neither measured nor
            changed. On a skip, their next step does nothing.
        scaler : optional
            The `GradScaler` that scaled the loss. The gradients are unscaled unless they already
            were. Needs `optimizer`, and `scaler.update()` before the next call.
        loss : optional
            The unscaled loss, as a number or a tensor. A non-finite one skips the step. With
            several processes, all of them must pass one.
        loss_scale : optional
            A factor that the gradients carry and must keep, because the optimizer takes it out.
        process_group : optional
            A group over which each gradient is sharded, or `Shards`, `Replicas` or `Stages`. FSDP
            and DTensor parameters are recognised without it.
        """
        if isinstance(parameters, PreparedParameters):  # A pipeline is calling.
            return self.runner.run(parameters.step)
        refusals.refuse_rate_keys(self, _BARE_CALL)
        refusals.refuse_pipeline_keys(self, _BARE_CALL)
        with self.runner.stages.sharing_refusals(process_group):
            setup = Setup(parameters, optimizer, process_group)
        setup.meet_other_stages(self.runner.stages)
        result = self.runner.run(StepGradients(setup, scaler, loss, loss_scale))
        refusals.refuse_lowered_rate(result, _BARE_CALL)
        return result

    # What a rule implements. Only `clip` is required.

    def clip(self, gradients: Gradients) -> Decision:
        """Applies the rule to finite, unscaled gradients, and says what it did."""
        raise NotImplementedError(f"{type(self).__name__} must implement clip().")

    def get_needs(self) -> Needs:
        """Returns what the rule needs of the parameters, and what it will read."""
        return Needs()

    def check_layout(self, layout: Layout) -> None:
        """Raises a `ConfigurationError` if the rule cannot be right on these parameters."""
        needs.check(self.get_needs(), layout, f"'{self.type_name}'")

    def rate_keys(self) -> List[str]:
        """Returns the keys that are set, and that can work only where the rate can be lowered."""
        return []

    def limits_global_norm(self) -> bool:
        """Returns whether any threshold that it reports is a limit on the global 2-norm."""
        return False

    def start_from(self, norms: Sequence[float]) -> bool:
        """
        Gives a rule that joins a run the healthy 2-norms so far, oldest first. Returns whether
        it has a use for them.
        """
        return False

    def state_identity(self) -> Dict[str, Any]:
        """Returns the settings under which alone the rule's `state` has its meaning."""
        return {}

    def after_load(self) -> None:
        """Fits a `state` that has just been loaded to the settings, or raises `ValueError`."""

    def only_watches(self) -> bool:
        """
        Returns whether no rule in the block ever clips. A framework's own limit then stays on.
        """
        return not any(rule.may_clip for rule in every_rule(self))

    def inner_rules(self) -> Dict[str, "GradientClipper"]:
        """Returns the rules that this one holds, by label."""
        return {}

    def block_settings(self) -> Dict[str, Any]:
        """Returns the rule's own keys, as a block would give them."""
        return blocks.settings_of(self)

    # Checkpoints and blocks

    def state_dict(self) -> Dict[str, Any]:
        """
        Returns a copy of the clipper's state, as numbers and strings under keys that never change.
        """
        return saving.dump(self)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        """Restores `state_dict()`. If that raises, the clipper is as it was."""
        before = saving.dump(self)
        try:
            saving.load(self, state_dict)
        except (ConfigurationError, AttributeError, LookupError, TypeError, ValueError) as error:
            saving.load(self, before)
            if isinstance(error, ConfigurationError):
                raise
            raise schema.damaged(error) from error
        self.runner.is_in_use = False  # The history is now the one that the caller chose.

    def to_config(self) -> Dict[str, Any]:
        """Returns the block that builds this clipper, with its defaults filled in."""
        return self._to_params()

    def to_params(self) -> Params:
        """Returns `to_config()` as AllenNLP's `Params`."""
        return Params(self._to_params())

    def _to_params(self) -> Dict[str, Any]:  # AllenNLP's name for `to_config`.
        block = {"type": self.type_name, **self.block_settings(), **self.run_settings.changed()}
        if "callbacks" in block:
            block["callbacks"] = [blocks.block_of(callback) for callback in block["callbacks"]]
        return block

    def __repr__(self) -> str:
        block = self.to_config()
        if "callbacks" in block:  # Their keys may hold a secret, such as a web hook's address.
            block["callbacks"] = [callback["type"] for callback in block["callbacks"]]
        settings = (f"{key}={value!r}" for key, value in block.items() if key != "type")
        return f"{self.type_name}({', '.join(settings)})"
