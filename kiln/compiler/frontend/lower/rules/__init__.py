"""The rules, a module for each family. Each is imported here, which registers its rules.

Rules write plain, small ops and leave fusion and layouts to the backend. Where the standard is silent or
ONNX Runtime departs from it, they follow ONNX Runtime, which is what an artifact is checked against.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
