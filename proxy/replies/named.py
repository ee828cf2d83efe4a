"""vLLM's `prompt_logprob_token_ids`: the scores of named tokens at each position of a prompt.

Row i holds candidates for the token that was sent at index `prompt_logprob_start + i + 1`.
"""

import base64
import io

import numpy as np

from proxy.config.settings import Limits
from proxy.http import limits
from proxy.http.errors import ApiError
from proxy.http.schemas import GeneratingRequest
from scorer.scores import Floats
from scorer.text.prompts import Prompt, check_ids
from scorer.text.vocabulary import Vocabulary
from scorer.work import NO_TOKEN, Span

FIELD = "prompt_logprob_token_ids"
REPLY_FIELD = "prompt_token_id_logprobs"


def check(bounds: Limits, request: GeneratingRequest, vocabulary: Vocabulary) -> None:
    if (ids := request.prompt_logprob_token_ids) is not None:
        limits.check(bounds, "logprobs", ids.shape[-1], FIELD)
        check_ids(vocabulary, [t for t in (ids.min(), ids.max()) if t != NO_TOKEN], FIELD)


def width(request: GeneratingRequest) -> int:
    ids = request.prompt_logprob_token_ids
    return 0 if ids is None else int(ids.shape[-1])


def span(request: GeneratingRequest, prompt: Prompt, scores_all: bool) -> Span:
    """Without `scores_all`, only the positions that have named tokens are scored."""
    if (ids := request.prompt_logprob_token_ids) is None:
        return prompt.span(1 if scores_all else prompt.length)
    rows, sent = _rows(request, prompt), prompt.length - prompt.added
    if rows < 1:
        reason = f"the prompt has {sent} tokens, so there is no position after prompt_logprob_start"
        raise ApiError(400, reason, "prompt_logprob_start")
    if ids.ndim == 2 and len(ids) != rows:
        reason = f"{FIELD} has {len(ids)} rows, but a prompt of {sent} tokens needs {rows}"
        raise ApiError(400, f"{reason}: one for each token after prompt_logprob_start", FIELD)
    first = 1 if scores_all else prompt.length - rows
    named = np.full((prompt.length - first, ids.shape[-1]), NO_TOKEN, np.int32)
    named[-rows:] = ids
    return prompt.span(first)._replace(named=named)


def encoded(request: GeneratingRequest, prompt: Prompt, scores: Floats) -> str:
    """As vLLM sends the matrix: a .npy file in base64."""
    np.save(file := io.BytesIO(), scores[-_rows(request, prompt) :])
    return base64.b64encode(file.getbuffer()).decode()


def _rows(request: GeneratingRequest, prompt: Prompt) -> int:
    return prompt.length - prompt.added - 1 - request.prompt_logprob_start
