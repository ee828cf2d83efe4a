"""Whether a served model fills in the middle, with which tokens, and in which order."""

from proxy.config.settings import FimSettings
from proxy.upstream.client import Caller, Upstream
from scorer.errors import Unsupported
from scorer.tasks import Once
from scorer.text.fim import FimLayout
from scorer.text.vocabulary import FimTokens, Vocabulary


class InfillSupport:
    def __init__(self, settings: FimSettings, upstream: Upstream | None) -> None:
        self._settings = settings
        self._upstream = upstream
        self._suffix_first: Once[bool] = Once()

    def tokens(self, vocabulary: Vocabulary) -> FimTokens:
        if not self._settings.enabled:
            return FimTokens()
        overrides = {}
        for role, text in self._settings.tokens:
            if text is not None:
                overrides[role] = _named_token(vocabulary, text, f"fim.tokens.{role}")
        return vocabulary.fim._replace(**overrides)

    def applies(self, vocabulary: Vocabulary, suffix: str) -> bool:
        """False if the suffix is ignored and the prefix is completed as an ordinary prompt."""
        missing = self.tokens(vocabulary).missing()
        if not (missing and suffix) or self._settings.fallback == "drop_suffix":
            return not missing
        cause = (
            f"the model lacks the fill-in-the-middle tokens {', '.join(missing).upper()} "
            "(fim.tokens can name them)"
            if self._settings.enabled
            else "fill-in-the-middle is turned off (fim.enabled)"
        )
        cure = "with fim.fallback: drop_suffix, the prefix is completed alone"
        raise Unsupported(f"{cause}; {cure}", "suffix")

    async def layout(self, caller: Caller, vocabulary: Vocabulary) -> FimLayout:
        upstream, found = self._upstream, vocabulary.fim
        if self._settings.order or upstream is None or found.missing():
            return FimLayout(self.tokens(vocabulary), self._settings.order == "suffix_first")

        async def ask() -> bool:
            # Only the prompt that /infill builds shows whether --spm-infill is on.
            body = {"input_prefix": "", "input_suffix": "", "n_predict": 1, "cache_prompt": False}
            prompt: str = (await upstream.json("/infill", caller, body))["prompt"]
            pre, suf = (vocabulary.spelling(token) or "" for token in (found.pre, found.suf))
            return prompt.find(suf) < prompt.find(pre)

        return FimLayout(self.tokens(vocabulary), await self._suffix_first.get(ask))

    def known_order(self, vocabulary: Vocabulary) -> str | None:
        if self.tokens(vocabulary).missing():
            return None
        if self._settings.order or self._upstream is None or vocabulary.fim.missing():
            return self._settings.order or "prefix_first"
        return {True: "suffix_first", False: "prefix_first", None: None}[self._suffix_first.peek()]


def _named_token(vocabulary: Vocabulary, text: str, setting: str) -> int:
    if text.isdecimal() and int(text) < len(vocabulary):
        return int(text)
    if text in vocabulary.keys:
        return vocabulary.keys.index(text)
    raise Unsupported(f"{setting} is {text!r}, which is no token or id of this model")
