"""Streaming a multipart body into a `Form`. No more than one chunk of it is ever in memory."""

import asyncio
import errno
from functools import partial

from anyio import CapacityLimiter
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from kiln.base.errors import InvalidRequestError, KilnError, LimitExceededError
from kiln.spec.settings import Settings
from kiln.store.detached import detached
from kiln_service.form import Form


async def receive(request: Request, form: Form, settings: Settings, threads: CapacityLimiter) -> None:
    _check_size(int(request.headers.get("content-length", 0)), settings)
    try:
        reader = _Reader(_boundary(request), form)
        chunks = request.stream()
        size = 0
        while chunk := await asyncio.wait_for(anext(chunks, b""), settings.upload_stall_seconds):
            size += len(chunk)
            _check_size(size, settings)
            async with threads:
                await asyncio.wrap_future(detached(partial(reader.parser.write, chunk)))
    except FormParserError as error:
        raise _malformed(f"cannot be read ({error})") from None
    except ClientDisconnect:
        raise _malformed("was cut off") from None
    except TimeoutError:
        raise InvalidRequestError(
            f"The upload sent nothing for {settings.upload_stall_seconds:g} s. Send it again.",
            code="upload_stalled",
        ) from None
    except OSError as error:
        if error.errno == errno.EIO:
            message = "The service cannot reach its storage. Send the upload again shortly."
            raise KilnError(message, code="unavailable") from error
        raise KilnError(
            f"The service could not store the upload ({error.strerror or type(error).__name__}). "
            "Its operator must check the storage.",
            code="storage_failed",
        ) from error
    # The parser itself takes a body that stops in the middle of a file.
    if not reader.closed:
        raise _malformed("ends before its closing boundary")


def _boundary(request: Request) -> bytes:
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data":
        raise InvalidRequestError(
            "Send multipart/form-data, as in: curl -F model=@model.onnx", code="unsupported_media_type"
        )
    if not parameters.get(b"boundary"):
        raise _malformed("has no boundary in its Content-Type")
    return parameters[b"boundary"]


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_bytes:
        raise LimitExceededError(
            f"This service takes uploads of up to {settings.max_upload_bytes} bytes. "
            "Its operator can raise KILN_MAX_UPLOAD_BYTES."
        )


def _malformed(fault: str) -> KilnError:
    return InvalidRequestError(
        f"The multipart body {fault}. Send it again, and let the HTTP client set Content-Type.",
        code="invalid_multipart",
    )


class _Reader:
    """Turns the parser's callbacks, which come in fragments, into calls on the form."""

    def __init__(self, boundary: bytes, form: Form) -> None:
        self.closed = False
        self._form = form
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition = b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, start, end: form.write(data[start:end]),
                "on_part_end": form.end,
                "on_end": self._close,
            },
        )

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        name, filename = (parameters.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        self._form.begin(name, filename)

    def _close(self) -> None:
        self.closed = True
