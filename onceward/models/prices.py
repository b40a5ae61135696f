"""What a model costs and how much it can read: the user's figures, or genai-prices'."""

import contextlib

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from onceward.models.completion import Completion
from onceward.models.model import Model


class ModelFacts:
    def __init__(self, model: Model, base_url: str) -> None:
        self._own = model.price
        self._listed = None
        # A proxy's URL is in no list, so the name alone is tried next, unless it is a local one.
        is_local = ":" in model.name or model.name.endswith(".gguf")
        for url in [base_url] if is_local else [base_url, None]:
            with contextlib.suppress(LookupError):
                self._listed = get_snapshot().find_provider_model(model.name, None, None, url)
                break
        listed_window = self._listed[1].context_window if self._listed else None
        self.context_window = model.context_window or listed_window
        self.known = bool(self._own or self._listed)

    def cost(self, reply: Completion) -> float | None:
        if self._own:
            return (reply.input_tokens * self._own[0] + reply.output_tokens * self._own[1]) / 1e6
        if not self._listed:
            return None
        provider, info = self._listed
        usage = Usage(
            input_tokens=reply.input_tokens,
            cache_read_tokens=reply.cached_tokens,
            output_tokens=reply.output_tokens,
        )
        return float(info.calc_price(usage, provider).total_price)
