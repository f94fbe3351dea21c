"""The counters and scores in one printed line, each named by the words before it.

    Epoch: [3][20/391]  Time 0.21 (0.25)  Loss 0.81 (0.93)

has the counters epoch=3 and batch=20 of 391, and the score loss=0.81. A number whose meaning the
line does not give, such as 0.93 here, is left out: a wrong number is worse than none.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .score_names import SPLITS, is_usual, words_of

LONGEST = 2000  # letters in a line of scores
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+"
NUMBER = rf"(?:(?<!\w)[-+])?(?:{DIGITS})(?:e[-+]?\d+)?"
UNIT = r"(?:[mµun]?s|secs?|seconds|m|mins?|minutes|h|hours|[kmgt]i?b|[kmg]|\w+/s(?:ec)?|m?s/\w+)"
SUFFIXES = "pth?|ckpt|py|jsonl?|csv|txt|png|jpg|ya?ml|log|np[yz]|pkl|bin|gz|zip|tar|safetensors|h5"
TOKEN = re.compile(
    rf"""
    (?P<other> \d+[-/]\d\d[-/]\d\d[\d_T:-]* | \d+:\d\d(?::\d\d)?(?:[.,]\d+)? | \d+(?:\.\d+){{2,}}
      | (?<![\w./\\~=-]) (?: [\w./\\~=-]+\.(?:{SUFFIXES})\b | [.~]*/[a-z]\S* | \w+://\S+ )
      | {NUMBER} \s?{UNIT}\b (?: (?<=\d[a-z]) | (?<=\d[a-z]{{2}}) | (?![\s:=]*\d) )
      | \d{{1,3}}%\|[^|]*\| | @\[[^\]]*\] )
    | (?P<noise> grad_fn=<\w+> | device='[\w:]+' | dtype=[\w.]+ | np\.\w+ | tensor(?=\() )
    | (?P<value> {NUMBER} | [-+]?\b(?:nan|inf)\b )
      (?: (?:\s*/\s*|\s(?:out\s)?of\s) (?P<total> {NUMBER} ) )?
      (?P<percent> \s?% | (?:\scorrect)?\s?\(\s*[\d.]+\s?%\) )?
      (?: db\b | (?P<stuck> [a-z]\w* | ,\d+ ) )?
    | (?P<word> (?:epoch|ep|e|step|iter|it)(?=\d+\b) | top\s\d\b | \w\(\w(?:\(\w\))?\)
      | [^\W\d](?: \w | @[\d.:]*\d | [-/.](?=[^\W\d]) | -\d+(?![\d.]) )* )
    | (?P<gap> [,;|()\[\]{{}}<>] | \s-+\s | \.\s | :\s+(?=[a-z])(?!nan|inf|tensor|np\.) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
NO_SCORES = re.compile(r'\w*Warning\b|^\s*File "|Namespace\(|Config\(|Arguments\(')
COUNTERS = dict.fromkeys(["epoch", "ep", "e"], "epoch")
COUNTERS |= dict.fromkeys(["step", "steps", "iter", "iteration", "it", "itr", "updates"], "step")
COUNTERS |= {name: name for name in ("batch", "episode", "round", "update", "generation", "fold")}
COUNTERS |= {"timestep": "step", "timesteps": "step", "frames": "frame", "frame": "frame"}
FILLERS = {"a", "an", "the", "of", "on", "at", "in", "is", "was", "for", "with", "after", "and"}
FILLERS |= {"set", "to", "from", "end", "over", "info", "main", "root"}
QUALIFIERS = {"best", "avg", "mean", "std", "min", "max"}
NOT_A_SCORE = re.compile(
    r"(^|_)(\w*time|eta|elapsed|took|duration|wall|remaining|m?s|secs?|seconds?|dt|speed|throughput"
    r"|[fsiwt]ps|mfu|\w*mem|memory|[gc]pu|[mg]b|size|params?|parameters|version|seed|rank|cuda"
    r"|weight|scale|coef|threshold|target|every|interval|smoothing|accum\w*|accel\w*|patience|split"
    r"|pid|(improv|decreas|increas|sav)(e|ed|ing|ement))(_|$)|^data$"
)
ZEROS = str.maketrans("123456789", "000000000")
CELLS = re.compile(r"\s*[|│,\t]\s*|\s\s+")


class Count(NamedTuple):
    value: float
    total: float | None


class Name(NamedTuple):
    own: str
    context: str  # other words of the line, which tell it from a namesake
    is_whole: bool  # it is written as a whole number


class Line(NamedTuple):
    counters: dict[str, Count]
    scores: dict[Name, float]


@dataclass
class _Shape:
    """Where a line's numbers stand. Lines that differ only in those have one shape."""

    counters: dict[str, re.Match[str]] = field(default_factory=dict)
    scores: dict[Name, re.Match[str]] = field(default_factory=dict)
    numbered_words: list[re.Match[str]] = field(default_factory=list)  # such as Acc@5

    def fits(self, text: str) -> bool:
        return all(text.startswith(word[0], word.start()) for word in self.numbered_words)


class LineReader:
    """It remembers the headers of tables, so give it the lines in their order."""

    def __init__(self) -> None:
        self._shapes: dict[str, _Shape] = {}
        self._headers: dict[int, list[str]] = {}  # by their number of cells

    def read(self, text: str) -> Line:
        text = self._with_headers(text) if len(text) < LONGEST else ""
        key = text.translate(ZEROS)
        shape = self._shapes.get(key)
        if shape is None or not shape.fits(text):
            shape = self._shapes[key] = _ShapeFinder(text).shape
        counters = {name: _numbers(text, at) for name, at in shape.counters.items()}
        return Line(counters, {name: _score(text, at) for name, at in shape.scores.items()})

    def _with_headers(self, text: str) -> str:
        """A table's row, as if each cell were printed with its name."""
        text = text.strip(" |│")
        if pair := re.fullmatch(
            r"([^\W\d][\w/]*) *[|│] *([-+.\de]+)", text
        ):  # a table of two columns
            return " ".join(pair.groups())
        if not self._headers and re.search(r"\d\.\d", text):
            return text
        for cells in (text.split(), CELLS.split(text)):
            numbers = sum(bool(re.match(r"[-+.]?\d|nan$", cell)) for cell in cells)
            if numbers == len(cells) and numbers in self._headers:
                return " | ".join(map(" ".join, zip(self._headers[numbers], cells, strict=True)))
            is_header = len(cells) > 1 and not re.search(r"(?<![\w@.:-])\d|[:=]\s", text)
            if is_header and any(map(is_usual, cells)) and not FILLERS & {*cells}:
                self._headers[len(cells)] = cells
        return text


def _numbers(text: str, at: re.Match[str]) -> Count:
    value, total = (text[slice(*at.span(part))].replace(",", "") for part in ("value", "total"))
    return Count(float(value), float(total) if total else None)


def _score(text: str, at: re.Match[str]) -> float:
    """`9850/10000` is 0.985, and `9850/10000 (98%)` is 98.5."""
    value, total = _numbers(text, at)
    if total is None:
        return value
    return (100 if at["percent"] else 1) * value / total if total else float("nan")


class _ShapeFinder:
    def __init__(self, text: str) -> None:
        self.shape = _Shape()
        self._phrase: list[str] = []  # the words since the last number or gap
        self._heading: list[str] = []  # words that have named nothing
        self._latest: list[str] = []  # those of the score before
        self._latest_split: list[str] = []
        self._unnamed: list[re.Match[str]] = []
        self._text = text
        for token in () if NO_SCORES.search(text) else TOKEN.finditer(text):
            self._take(token)
        self._take_a_closing_tag()
        names = ["epoch", "batch"] if len(self._unnamed) > 1 or self.shape.counters else ["step"]
        names = [name for name in names if name not in self.shape.counters]
        self.shape.counters |= dict(zip(names, self._unnamed, strict=False))

    def _take_a_closing_tag(self) -> None:
        """As in `loss 0.13 [val]`."""
        tag = re.search(r"[\[(]([a-z]+)[\])]$", self._text.lower())
        if tag and tag[1] in SPLITS and not self._latest_split:
            scores = self.shape.scores.items()
            self.shape.scores = {n._replace(own=f"{tag[1]}_{n.own}"): at for n, at in scores}

    def _take(self, token: re.Match[str]) -> None:
        if token["word"]:
            self._phrase += words_of(re.sub(r"(?i)(?<=top)[ -]", "", token[0]))
            self.shape.numbered_words += [token] if re.search(r"\d", token[0]) else []
        elif token["value"] and not token["stuck"]:
            self._take_number(token)
        elif token["gap"]:
            ends_a_remark = token[0] == ")" and self._text[token.start() - 1] not in "0123456789"
            is_held = token[0] in "[(" or ends_a_remark
            if not is_held or not self._is_named:  # as in Epoch: [3], or loss (val) 0.5
                self._end_the_phrase()
        elif not token["noise"]:
            self._phrase = []

    @property
    def _is_named(self) -> bool:
        return bool(self._phrase) and (self._phrase[-1] in COUNTERS or _is_usual(self._phrase))

    def _end_the_phrase(self) -> None:
        self._heading += [word for word in self._phrase if word not in FILLERS]
        self._phrase = []

    def _take_number(self, token: re.Match[str]) -> None:
        last = self._phrase[-1] if self._phrase else ""
        is_whole = token["value"].replace(",", "").isdigit()
        after = self._text[token.end() :]
        counted = re.match(r"\s(epoch|step|iteration|episode|round|batch)e?s\b(?![:=])", after)
        if last in COUNTERS and (is_whole or self._phrase == ["epoch"]):
            self._phrase.pop()
            if "best" not in self._phrase:
                self.shape.counters.setdefault(COUNTERS[last], token)
            self._hold_the_name()
        elif is_whole and counted and not self._is_named:
            self.shape.counters.setdefault(COUNTERS[counted[1]], token)
        elif is_whole and last in FILLERS and not token["percent"] and re.match(r" \w", after):
            pass  # as in: accuracy on the 10000 test images
        elif is_whole and self._is_a_position(token):
            self._unnamed.append(token)
            self._end_the_phrase()
        else:
            self._take_score(token, after)

    def _hold_the_name(self) -> None:
        """As in `average loss at step 100: 0.53`."""
        if not _is_usual(self._phrase):
            self._end_the_phrase()

    def _is_a_position(self, token: re.Match[str]) -> bool:
        before = self._text[: token.start()].rstrip()
        is_bracketed = before.endswith("[") or (before.endswith(",") and bool(self._unnamed))
        if self.shape.scores:
            return is_bracketed and bool(token["total"])
        return not _is_usual(self._phrase) and bool(token["total"] or is_bracketed or not before)

    def _take_score(self, token: re.Match[str], after: str) -> None:
        words = [word for word in self._phrase if word not in FILLERS]
        self._phrase = []
        named_after = re.match(r"\s((?:test |validation )?\w+)(?=[.!]?$|,| on | after )", after)
        if named_after and is_usual(named_after[1]) and not _is_usual(words):
            words = words_of(named_after[1])  # as in: reached 93.2% accuracy
        elif words and {*words} <= QUALIFIERS:
            words = [*self._latest, *words]
        elif words and {*words} <= SPLITS.keys():  # as in: loss: train 0.3, val 0.4
            before = self._latest if SPLITS.keys() & self._latest else []
            metric = before or [word for word in self._heading if is_usual(word)]
            words += [word for word in metric if word not in SPLITS]
        has_a_twin = re.match(r"\s+-?\d+\.\d+\b(?!\s?[a-z]{1,3}\b(?![:= ]+\d))", after)
        is_a_pair = token["total"] and "." in token[0].partition("(")[0]
        if not words or has_a_twin or is_a_pair or NOT_A_SCORE.search("_".join(words)):
            return
        self._latest = [word for word in words if word not in QUALIFIERS] or words
        heading_split = [word for word in self._heading if word in SPLITS][-1:]
        own_split = [word for word in words if word in SPLITS]
        self._latest_split = own_split or heading_split or self._latest_split
        # After `val loss`, an accuracy is the validation's. After `train loss`, it may be either's.
        is_held_out = any(SPLITS[word] != "train" for word in self._latest_split)
        follows = is_held_out and _is_usual(words) and "loss" not in words
        words = (
            words if own_split else [*(self._latest_split if follows else heading_split), *words]
        )
        context = [word for word in self._heading if word not in SPLITS and word not in words][-2:]
        context += [word for word in self._latest_split if word not in words]
        is_whole = bool(re.fullmatch(r"[-+]?[\d,]+", token[0]))
        name = Name("_".join(words[-5:]), "_".join(context), is_whole)
        self.shape.scores.setdefault(name, token)


def _is_usual(words: list[str]) -> bool:
    return is_usual("_".join(words))
