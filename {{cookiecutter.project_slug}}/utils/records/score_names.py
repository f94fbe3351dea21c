"""What a score's name says: its split, its metric, and whether it is better high or low."""

import re
from functools import cache

SPLITS = {"train": "train", "training": "train", "trn": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val", "validating": "val", "dev": "dev"}
SPLITS |= {"eval": "eval", "evaluation": "eval", "evaluating": "eval"}
# What a word of a metric's name starts or ends with; the short ones must be all of the word.
USUAL_DIRECTIONS = {
    "min": ("loss|err|error|mse|mae|mape|nll|perplexity|ppl|brier", "wer|cer|ece|fid|bpc|bpb"),
    "max": (
        "acc|accuracy|f1|auc|auroc|precision|recall|iou|dice|bleu|rouge|psnr|ssim|r2|reward",
        "m?ap|return|ndcg|mrr|mcc",
    ),
}
OTHER_SCORES = re.compile(r"(^|_)(score|cost|elbo|kl|prec|top_?\d|correct|success|rew|hr)")


def usual_direction(metric: str) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", metric).lower()  # meanErrorRate
    for mode, (ends, words) in USUAL_DIRECTIONS.items():
        start = "(?<![a-z])"
        end = "(?![a-z])"
        if re.search(f"{start}({ends})|({ends})s?{end}|{start}({words}){end}", name):
            return mode
    return None


@cache
def is_usual(name: str) -> bool:
    """Whether it is known for a score's, as loss and accuracy are."""
    return bool(usual_direction(name) or OTHER_SCORES.search(name.lower()))


def words_of(name: str) -> list[str]:
    return re.findall(r"(?:[^\W_]|@|\.(?=\d))+", name.lower())


@cache
def split_and_metric(name: str) -> tuple[str, str]:
    """The same for `val loss`, `val_loss` and `Loss/validation`. There may be no split."""
    words = words_of(name)
    split = next((word for word in words if word in SPLITS), "")
    metric = "_".join(word for word in words if word != split)
    return (SPLITS.get(split, ""), metric) if metric else ("", split)
