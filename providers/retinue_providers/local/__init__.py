"""A small model in this process. Importing this package needs none of the `local` extra."""

from collections import defaultdict
from importlib.util import find_spec

import anyio

from ..catalog import ProviderSpec
from ..draft import Draft
from ..errors import ProviderError
from ..link import Link
from ..provider import Provider, Request
from ..usage import Usage
from .answer import Answer
from .cache import converted
from .engine import Engine
from .prompt import render
from .sampling import Sampling

__all__ = ["provider"]

_EXTRA = ("ctranslate2", "huggingface_hub", "numpy", "tokenizers")


class LocalProvider(Provider):
    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._preparing: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    def lacks(self, link: Link) -> str | None:
        if all(find_spec(name) for name in _EXTRA):
            return None
        return 'The local provider needs its extra: run pip install ".[local]" in a checkout.'

    async def generate(self, request: Request, link: Link, draft: Draft) -> None:
        sampling = Sampling.of(link.params)
        engine = await self._engine(link)
        prompt = render(request)
        answer = Answer(draft, sampling.stop, takes_calls=bool(request.tools))
        with engine.start(prompt, sampling) as job:
            async for step in job:
                draft.usage = Usage(step.input_tokens, step.output_tokens)
                answer.feed(step.text)
                await draft.publish()
                if answer.is_complete:
                    break
                if step.is_cut_off:
                    draft.stop = "max_tokens"
        answer.finish()
        await draft.publish()

    async def _engine(self, link: Link) -> Engine:
        model = link.route.model
        async with self._preparing[model]:
            if model not in self._engines:
                if remedy := self.lacks(link):
                    raise ProviderError("not_found", remedy)
                self._engines[model] = Engine(await converted(model, link.route.proxy_url))
        return self._engines[model]

    async def aclose(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()


def provider(spec: ProviderSpec, pools: object) -> Provider:
    return LocalProvider()
