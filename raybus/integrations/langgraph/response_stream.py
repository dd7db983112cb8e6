"""Counts and streams the tokens of a chat model's response."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun

from raybus.integrations.langgraph.chunks import ChunkWriter
from raybus.model_calls.metering import RequestMeter, RequestPolicy


class ResponseStream:
    """The tokens of one request, which may be sent several times."""

    def __init__(self, policy: RequestPolicy, writer: ChunkWriter, *, streams_text: bool) -> None:
        self.meter = RequestMeter(policy, streams_text=streams_text)
        self.has_streamed_text = False
        self.output_length = 0
        """The characters of text and of tool arguments that the current sending has received."""
        self._writer = writer
        self._streams_text = streams_text
        self._tokens: list[tuple[Any, Any]] = []
        self._unsent_text = ""

    @contextmanager
    def receive_tokens(self, run_manager: Any) -> Iterator[Any]:
        """Yield a copy of LangChain's `run_manager`, which reports the tokens of one sending here."""
        self.has_streamed_text, self.output_length, self._unsent_text = False, 0, ""
        report_token, manager = run_manager.on_llm_new_token, copy.copy(run_manager)

        def receive_token(token: Any, **options: Any) -> None:
            self._tokens.append((token, options.get("chunk")))
            self._flush_tokens()
            report_token(token, **options)

        async def receive_token_async(token: Any, **options: Any) -> None:
            # Nothing reaches the broker until the model yields to the loop, so the tokens of one read share a chunk.
            if not self._tokens:
                asyncio.get_running_loop().call_soon(self._flush_tokens)
            self._tokens.append((token, options.get("chunk")))
            if run_manager.handlers:
                await report_token(token, **options)

        is_async = isinstance(run_manager, AsyncCallbackManagerForLLMRun)
        manager.on_llm_new_token = receive_token_async if is_async else receive_token
        try:
            yield manager
        finally:
            self._flush_tokens()

    def _flush_tokens(self) -> None:
        tokens, self._tokens = self._tokens, []
        texts, arguments = [], []
        for token, chunk in tokens:
            message = getattr(chunk, "message", None)
            texts.append(token if isinstance(token, str) else "" if message is None else message.text)
            arguments += [call["args"] or "" for call in getattr(message, "tool_call_chunks", ())]
        text = "".join(texts)
        if output := text + "".join(arguments):
            self.output_length += len(output)
            self.meter.count_output(output)
        if text and self._streams_text:
            self._unsent_text += text
            if self.has_streamed_text or self._writer.acquire_stream(self.meter):
                self.meter.stream_text(self._unsent_text)
                self.has_streamed_text, self._unsent_text = True, ""
