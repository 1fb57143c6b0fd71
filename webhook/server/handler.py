"""The TLS port: POST /mutate and /validate."""

import asyncio
import logging
import time
import traceback

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11

from webhook.cluster.errors import ClusterError
from webhook.server.admission import Admission, NoPolicyError
from webhook.server.record import PATHS, Recorder
from webhook.server.review import MalformedError, Review

log = logging.getLogger(__name__)

MAX_REVIEW = 8 * 1024 * 1024
MAX_VALUES = 250_000  # Parsed, each takes up to 250 bytes: 8 MiB of `{},` would exhaust the memory limit.
_ROUTES = {f"/{path}": path for path in PATHS}
_QUICK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_BODY_TIMEOUT = 30  # no webhook is given longer
# Bodies that are still arriving share a bound on memory, which ordinary reviews are not held to.
_ORDINARY_BODY = 128 * 1024
_MOST_BUFFERED = 4 * MAX_REVIEW


class _RefusalError(Exception):
    def __init__(self, status: int, result: str, message: str) -> None:
        super().__init__(message)
        self.status, self.result = status, result


class _QuickResponse(web.StreamResponse):
    """A 200 on a connection that stays open. aiohttp's general way with headers costs a tenth of a review."""

    keep_alive = True

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self._answer = body

    async def prepare(self, request: web.BaseRequest) -> None:
        await request.writer.write(_QUICK_RESPONSE % (len(self._answer), self._answer))

    async def write_eof(self, data: bytes = b"") -> None:
        """All is written."""


class Handler:
    def __init__(self, admission: Admission, recorder: Recorder) -> None:
        self.is_draining = False
        self.last_request = 0.0  # by time.monotonic
        self._admission, self._recorder = admission, recorder
        self._buffered = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.last_request = began = time.monotonic()
        path = _ROUTES.get(request.rel_url.raw_path)
        if path is None:
            response = web.Response(status=404, text="this port serves POST /mutate and POST /validate\n")
        elif request.method != "POST":
            response = web.Response(status=405, text="use POST\n", headers={"Allow": "POST"})
        else:
            try:
                answer = await self._review(path, await self._read(request), began)
                if request.keep_alive and request.version == HttpVersion11 and not self.is_draining:
                    return _QuickResponse(answer)
                response = web.Response(body=answer, content_type="application/json")
            except _RefusalError as refusal:
                self._recorder.count(path, refusal.result, time.monotonic() - began)
                level = logging.ERROR if refusal.result == "error" else logging.WARNING
                log.log(
                    level, "review", extra={"path": path, "result": refusal.result, "error": str(refusal)}
                )
                response = web.Response(status=refusal.status, text=f"{refusal}\n")
        if self.is_draining:
            response.force_close()
        return response

    async def _review(self, path: str, body: bytes | bytearray, began: float) -> bytes:
        if len(body) > MAX_VALUES and sum(map(body.count, b"[{,")) > MAX_VALUES:
            raise _RefusalError(
                413, "oversized", f"a review may hold at most {MAX_VALUES:,} brackets and commas"
            )
        try:
            review = Review(body)
        except MalformedError as error:
            raise _RefusalError(400, "malformed", str(error)) from None
        try:
            decision = await self._admission.decide(path, review)
            answer = review.answer(decision)
        except Exception as error:
            raise _failure(review, error) from None
        self._recorder.decided(path, review, decision, time.monotonic() - began)
        return answer

    async def _read(self, request: web.BaseRequest) -> bytes | bytearray:
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise _RefusalError(415, "malformed", "a review may not be compressed")
        content = request.content
        if content.is_eof() and not content.exception():  # Most bodies come with their headers.
            return _within_limit(content.read_nowait())
        if (request.content_length or 0) > MAX_REVIEW:
            raise _oversized()
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT):
                while chunk := await content.readany():
                    body += chunk
                    self._buffered += len(chunk)
                    if len(_within_limit(body)) > _ORDINARY_BODY and self._buffered > _MOST_BUFFERED:
                        raise _RefusalError(503, "error", "too many large reviews at once")
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise _RefusalError(400, "malformed", "the body did not arrive whole") from None
        finally:
            self._buffered -= len(body)
        return body


def _within_limit(body: bytes | bytearray) -> bytes | bytearray:
    if len(body) > MAX_REVIEW:
        raise _oversized()
    return body


def _oversized() -> _RefusalError:
    return _RefusalError(413, "oversized", f"a review may be at most {MAX_REVIEW // 2**20} MiB")


def _failure(review: Review, error: Exception) -> _RefusalError:
    """A 500 and not a denial, so that the registration's failurePolicy decides."""
    facts = review.facts()
    about = f"{facts['kind']} {facts['namespace']}/{facts['name']}"
    if isinstance(error, NoPolicyError):
        return _RefusalError(500, "error", f"{about}: {error}")
    if isinstance(error, ClusterError):
        return _RefusalError(500, "error", f"{about}: cannot read the labels of its namespace: {error}")
    if problem := review.wrong_field():
        return _RefusalError(400, "malformed", problem[:500])
    # Not the exception's message, which could quote the pod's secrets.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a fault in Usher", extra={"uid": facts["uid"], "traceback": frames + type(error).__name__})
    return _RefusalError(500, "error", f"{about}: a fault in Usher; see its log")
