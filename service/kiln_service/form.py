"""The parts of `POST /compile`: what each may hold, and where its bytes go."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

from kiln.base.errors import InvalidModelError, InvalidRequestError, LimitExceededError, did_you_mean, quote
from kiln.base.file_names import safe_name
from kiln.spec.request import CompileRequest
from kiln.spec.shape_log import is_shape_log
from kiln.store.blobs import Blobs, BlobWriter
from kiln.store.files import JobFile, Role
from kiln.target import TARGETS
from kiln_service.reuse import reused_files

MAX_FILES = 10_000
MAX_TEXT_BYTES = 2**20

FILE_PARTS = {
    Role.MODEL: "The ONNX file. Required unless source_job is sent.",
    Role.DATA: "An external-data file, named by its location in the model or by an unambiguous base name.",
    Role.SAMPLES: "An .npz of real inputs, to check and time with.",
}
TEXT_PARTS = {
    "source_job": "The id of an earlier job, whose files are used again. A model that is sent too replaces "
    "its model. Data that is sent too replaces the file of its location or base name, or is added.",
    "source_data": "Which of that job's data files are used again: `all`, `none`, or their positions from 0, "
    "as in `0,2`. The default is all, or none if a model is sent.",
    "source_samples": "The same for its samples. The default is none.",
    "shape_hints": "Sizes or ranges for inputs and named dimensions, such as `input_ids:1x128`, "
    '`batch_size=1..8,sequence_length=128` or `{"input_ids": [1, 128]}`; or the text of a shape log.',
    "target": f"The processor to build for: {', '.join(TARGETS)} or cuda-sm_NN. The default, cpu, is the "
    "best level that the worker runs. Several levels of one architecture, with commas, go into one artifact.",
    "options": 'A JSON object such as `{"keep": "all"}`. The schema Options lists its members.',
}


class Form:
    """Takes the parts one after another, and refuses a bad one as soon as that shows."""

    def __init__(self, blobs: Blobs) -> None:
        self.files: list[JobFile] = []
        self._blobs = blobs
        self._texts: dict[str, str] = {}
        self._writers: list[BlobWriter] = []
        self._part = ""
        self._filename = ""
        self._text = bytearray()

    def begin(self, part: str, filename: str) -> None:
        self._part, self._filename = part, filename
        if part in TEXT_PARTS:
            self._text.clear()
        elif part in FILE_PARTS:
            if len(self._writers) == MAX_FILES:
                raise LimitExceededError(f"An upload may have {MAX_FILES} files. Join the external data.")
            self._writers.append(self._blobs.writer())
        else:
            known = [*map(str, FILE_PARTS), *TEXT_PARTS]
            raise InvalidRequestError(
                f"Unknown part {quote(part)}.{did_you_mean(part, known)} The parts are {', '.join(known)}."
            )

    def write(self, chunk: bytes) -> None:
        if self._part in FILE_PARTS:
            self._writers[-1].write(chunk)
            return
        self._text += chunk
        if len(self._text) > MAX_TEXT_BYTES:
            raise LimitExceededError(f"The part {self._part} may have {MAX_TEXT_BYTES} bytes at most.")

    def end(self) -> None:
        if self._part in FILE_PARTS:
            self._end_file(Role(self._part), self._writers[-1])
        else:
            self._end_text()

    @property
    def source_job(self) -> str | None:
        return self._stripped("source_job") or None

    def finish(self) -> CompileRequest:
        uploaded = [file for file in self.files if file.role is not Role.SAMPLES]
        for part in ("source_data", "source_samples"):
            if self._stripped(part) and not self.source_job:
                raise InvalidRequestError(f"{part} needs source_job, the job that has them.")
        models = sum(file.role is Role.MODEL for file in uploaded)
        if models > 1 or not (models or self.source_job):
            raise InvalidRequestError("Send exactly one part named model, as in: curl -F model=@model.onnx")
        _check_paths([file.name for file in uploaded])
        return self._request()

    def with_earlier(self, earlier: Sequence[JobFile]) -> list[JobFile]:
        """The form's files, and what it takes from those of `source_job`."""
        choices = self._stripped("source_data"), self._stripped("source_samples")
        files = [*reused_files(earlier, self.files, *choices), *self.files]
        _check_paths([file.name for file in files if file.role is not Role.SAMPLES])
        return files

    def _stripped(self, part: str) -> str:
        return self._texts.get(part, "").strip()

    def _request(self, *, with_hints: bool = True) -> CompileRequest:
        hints = self._texts.get("shape_hints") if with_hints else None
        return CompileRequest.parse(hints, self._texts.get("target"), self._texts.get("options"))

    def discard(self) -> None:
        for writer in self._writers:
            with suppress(OSError):  # The sweeper removes what a store that is away keeps.
                writer.discard()

    def _end_text(self) -> None:
        if self._part in self._texts:
            raise InvalidRequestError(f"The part {self._part} was sent twice. Send it once.")
        try:
            self._texts[self._part] = self._text.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidRequestError(f"The part {self._part} is not UTF-8 text. Save it as UTF-8.") from None
        if self._part != "shape_hints" or not is_shape_log(
            self._texts[self._part]
        ):  # The options may choose in it.
            self._request(with_hints=self._part == "shape_hints")

    def _end_file(self, role: Role, writer: BlobWriter) -> None:
        if not self._filename:
            if writer.size == 0:  # A browser sends this for a file field that was left alone.
                writer.discard()
                return
            raise InvalidRequestError(
                f"The part {role} has no filename, so it is text and not a file. With curl, put an @ before "
                f"the path: -F {role}=@PATH"
            )
        if role is Role.MODEL and writer.size == 0:
            raise InvalidModelError(f"{quote(self._filename)} is empty, so it is not an ONNX model.")
        self.files.append(JobFile(role, self._stored_name(role), writer.finish()))

    def _stored_name(self, role: Role) -> str:
        if role is not Role.DATA:  # Only messages use these names.
            return safe_name(PurePosixPath(self._filename).name) or role.value
        if name := safe_name(self._filename):
            return name
        raise InvalidRequestError(
            f"The data file's name {quote(self._filename)} must be a path inside the model's folder, "
            "such as weights/0.bin."
        )


def _check_paths(names: list[str]) -> None:
    """The model and its data must fit in one folder: no name twice, and no file where a folder is."""
    paths = sorted(PurePosixPath(name).parts for name in names)
    for first, second in pairwise(paths):
        if second[: len(first)] == first:
            raise InvalidRequestError(
                f"Two files claim the name {quote('/'.join(first))}. Send each data file once, with its "
                "whole location as the filename."
            )
