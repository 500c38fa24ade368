"""The usual names of metrics. They are a guess, for a run that does not state what it logs."""

import re
from functools import lru_cache
from typing import Iterable, NamedTuple, Optional, Sequence

# Each is a list of patterns for a `short_name`, the likeliest first.
STEP = "(.*_)?global_step", "_?step", "steps|it(er(ation)?s?)?|(num_)?updates?", "batch(_idx?)?"
EPOCH = ("epoch",)
LOSS = (
    *("loss_step", "loss", "batch_loss", "loss_epoch", "(lm|total|mean|avg)_loss", "loss_total"),
    "xent|nll|cross_entropy|cost",
)
LOSS_OF_A_PART = (r"(?!.*(best|min|max)_)(.*_)?loss(?!_scale|_weight)(_.*)?",)
NORM = (
    *("gradient_clipping_norm", r"(?!max_|clip_)(.*_)?grad(ient)?_?norm(_step)?", "g?norm"),
    r"grad_2(_0)?_norm_total(_step)?",
)
RATE = "(.*_)?learning_rate", "(?!min_|max_)(.*_)?lr", r"lr_.*(?<!momentum)(?<!weight_decay)"
REWARD = (r"(.*_)?(rewards?|(mean|episode|rlhf)_reward|ep_rew_mean|episod(e|ic)_return)(_step)?",)
PERPLEXITY = ("ppl|perplexity|xent|cross_entropy|lm_loss",)
ADVERSARY = (r"(.*_)?(d|g|disc\w*|gen\w*|adv\w*|critic|actor|policy|value|pg|ppo|grpo)(_.*)?",)

_HIGHER_IS_BETTER = (
    r"map(50|_0_5)?(_b)?",
    "f1(_?score|_measure)?",
    r"(pix_)?acc(uracy)?(_?1)?|top_?1",
    "m?iou|dice|auc|auroc|las|exact_match|em|(sacre)?bleu|rouge_?[1l]|psnr|ssim",
    "reward|return|ndcg|mrr|pearson|spearmanr?|matthews_correlation|meteor|chrf|r2",
)
_LOWER_IS_BETTER = ("wer|cer",)
_OVERALL = "(overall_|macro_|micro_|weighted_|mean_|avg_)?"
_ANY_SCORE = (*_HIGHER_IS_BETTER, *_LOWER_IS_BETTER)
OVERALL_SCORES = tuple(f"{_OVERALL}({s})(_epoch|_overall|_macro|_micro)?" for s in _ANY_SCORE)
SCORES = (*OVERALL_SCORES, *(f"(.*_)?({score})(_.*)?" for score in _ANY_SCORE))
VALIDATION_LOSS = ("loss_epoch", "loss", *LOSS, "ppl|perplexity|r?mse|mae", *LOSS_OF_A_PART)

VALIDATION_WORDS = "val|valid(?:ate|ation|ating)?|eval(?:uate|uation|uating)?|dev|test(?:ing)?"

_TRAINING = re.compile(r"^((train_samples|train|training)_)+|_train(ing)?$")
_VALIDATION = re.compile(
    rf"^(avg_|mean_|epoch_)?(({VALIDATION_WORDS}|metrics)_)+|_({VALIDATION_WORDS})$"
)


class Names(NamedTuple):
    """What the user has said that the metrics are called."""

    metric: Optional[str] = None
    """The metric to judge by, after + if higher is better and - if lower is."""
    step: Optional[str] = None
    loss: Optional[str] = None
    norm: Optional[str] = None
    rate: Optional[str] = None


def first_match(names: Iterable[str], patterns: Sequence[str]) -> Optional[str]:
    """Returns the name that matches the earliest of `patterns`, if any does."""
    short = {name: short_name(name) for name in names}
    return next((name for p in patterns for name in short if re.fullmatch(p, short[name])), None)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Returns whether a name matches any of `patterns`."""
    return first_match([name], patterns) is not None


def is_higher_better(name: str) -> bool:
    """Guesses from a metric's name whether higher is better."""
    is_lower = "loss" in name.lower() or re.search(r"(^|_)[wc]er($|_)", short_name(name))
    return matches(name, SCORES) and not is_lower


@lru_cache(maxsize=4096)
def is_validation(name: str) -> bool:
    """Returns whether a metric's name says that it is of validation."""
    return bool(_VALIDATION.search(plain_name(name))) and "train" not in name.lower()


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Returns a metric's plain name without a word such as "train" or "val"."""
    return _TRAINING.sub("", _VALIDATION.sub("", plain_name(name)))


def plain_name(name: str) -> str:
    """Returns a name in lower case, with underscores between its words, as in `val_loss`."""
    spaced = re.sub(r"\W+", "_", name.strip("+-(). \t").lower())
    return re.sub(r"(?<=[a-z])(?=loss|acc)", "_", spaced)
