"""A Hugging Face or GenAI folder: its ONNX models are compiled, and the same layout comes back."""

from kiln.folder.index import artifacts_under
from kiln.folder.job import FolderJob
from kiln.folder.model_folder import Member, ModelFolder
from kiln.folder.source import read_source

__all__ = ["FolderJob", "Member", "ModelFolder", "artifacts_under", "read_source"]
