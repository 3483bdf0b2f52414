"""Export the model in the first folder into the second. It runs as a script, and imports nothing of Kiln."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path


def _task(root: Path) -> str:
    """Optimum asks the hub for it, and so cannot tell for a folder."""
    import transformers
    from optimum.exporters.tasks import TasksManager

    modules = json.loads(path.read_bytes()) if (path := root / "modules.json").is_file() else []
    if any(
        module["type"].endswith(".Pooling") for module in modules
    ):  # sentence-transformers drops the head.
        return "feature-extraction"
    config = transformers.AutoConfig.from_pretrained(root, trust_remote_code=False)
    if not config.architectures:
        sys.exit("its config.json names no architecture")
    task: str = TasksManager.infer_task_from_model(getattr(transformers, config.architectures[0]))
    known = TasksManager.get_supported_tasks_for_model_type(
        config.model_type, "onnx", library_name="transformers"
    )
    return f"{task}-with-past" if f"{task}-with-past" in known else task


def main(root: str, output: str) -> None:
    from optimum.exporters.onnx import main_export

    main_export(
        root,
        output,
        task=_task(Path(root)),
        library_name="transformers",
        do_validation=bool(find_spec("onnxruntime")),
    )


if __name__ == "__main__":
    # Python puts a script's folder first, where Kiln's modules would hide packages of the same names.
    sys.path[:] = [each for each in sys.path if Path(each).resolve() != Path(__file__).resolve().parent]
    main(*sys.argv[1:])
