"""Why a model will not load. The runtime says "Protobuf parsing failed" for most causes."""

import re

from ortkit import runtime
from ortkit._util.text import format_names, printable
from ortkit.errors import ModelError
from ortkit.model.external import external_files
from ortkit.model.names import name_is_not_text
from ortkit.model.outline import outline_if_any, read_outline
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError, TruncatedError

_EXPORT = "Export the model to ONNX first."
_OTHER_FORMATS = (
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)",
        "is an HTML or XML page, not a model. Download the raw file instead.",
    ),
    (rb"PK\x03\x04", f"is a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}"),
    (rb"\x1f\x8b", "is gzip-compressed. Unpack it first."),
    (rb"\x80[\x02-\x05]", f"is a Python pickle. {_EXPORT}"),
    (rb"\x89HDF", f"is an HDF5 file. {_EXPORT}"),
    (rb"GGUF", f"is a GGUF file. {_EXPORT}"),
    (rb"(?s).{4}TFL3", f"is a TensorFlow Lite file. {_EXPORT}"),
    (rb'(?s).{4}\x00{4}\{"', f"is a safetensors file, which holds only weights. {_EXPORT}"),
)
_NO_OPERATOR = "not a registered function/op|No Op registered|Could not find an implementation"
_NOT_ONNX = "is not an ONNX model. Give the path of an .onnx or .ort file."
_TRUNCATED = "is truncated. Download or copy it again."


def diagnose(source: ModelSource, error: Exception) -> ModelError | None:
    """The fault in the model itself that explains why loading it failed, if there is one."""
    cause = _file_fault(source) or _runtime_fault(source, error)
    return ModelError(f"{printable(source.label)} {cause}") if cause else None


def lacks_operator(error: BaseException | None) -> bool:
    """Whether the runtime refused a model because it cannot run one of its nodes."""
    return re.search(_NO_OPERATOR, runtime.message_of(error) if error else "") is not None


def _file_fault(source: ModelSource) -> str | None:
    head = source.head()
    if not head:
        return "is empty. Download or export it again."
    if source.is_ort_format:
        return None
    for signature, cause in _OTHER_FORMATS:
        if re.match(signature, head):
            return cause
    fault = _TRUNCATED
    try:
        if read_outline(source):
            return _missing_weights(source)
    except MalformedError as error:
        if not isinstance(error, TruncatedError):
            fault = "is damaged. Download or export it again."
    return fault if head[0] == 0x08 else _NOT_ONNX  # a model starts with the tag of ir_version


def _missing_weights(source: ModelSource) -> str | None:
    files = external_files(source)
    if source.path is None:
        if not files:
            return None
        return f"keeps its weights in {format_names(files)}. Pass the model's path, not its bytes."
    folder = source.path.parent
    if missing := [name for name in files if not (folder / name).is_file()]:
        return (
            f"keeps its weights in external data that is missing: {format_names(missing)}. "
            f"Put it in {printable(str(folder))}."
        )
    signature, cause = _OTHER_FORMATS[0]
    for name in files:
        if ModelSource(name, folder / name).head().startswith(signature):
            return f"keeps its weights in {name!r}, which {cause}"
    return None


def _runtime_fault(source: ModelSource, error: Exception) -> str | None:
    message = runtime.message_of(error)
    version = runtime.load().__version__
    upgrade = "Upgrade ONNX Runtime, or"
    if found := re.search(r"IR version: (\d+), max supported IR version: (\d+)", message):
        outline = outline_if_any(source)
        opset = outline.opsets.get("ai.onnx") if outline else "unknown"
        return (
            f"has IR version {found[1]} (opset {opset}), and ONNX Runtime {version} reads up to "
            f"IR version {found[2]}. {upgrade} export with an older opset and "
            f"ir_version={found[2]}."
        )
    if found := re.search(r"Opset (\d+) is under .* domain (\S+) is till opset (\d+)", message):
        return (
            f"uses opset {found[1]} of {printable(found[2])}, and ONNX Runtime {version} runs up "
            f"to {found[3]}. {upgrade} export with opset {found[3]} or lower."
        )
    if found := re.search(r"(\S+?)(\(-?\d+\))? is not a registered function/op", message):
        return (
            f"uses the operator {printable(found[1])}, which ONNX Runtime does not have. "
            "Give the library that defines it in op_libraries, or an Operator with a kernel."
        )
    if found := re.search(
        r"find an implementation for (\w+)\(\d+\) node with name '(.*)'", message
    ):
        return _missing_kernel(source, *found.groups())
    if found := re.search(r"EPContext node generated by '(\w+)' is not compatible", message):
        return (
            f"was compiled for {found[1]}, and no other provider can load it. Use "
            f"provider={runtime.short_name(found[1])!r}, or the model that it was compiled from."
        )
    if found := re.search(r"Failed to construct locale with name:([^:]*)", message):
        return (
            f"has a StringNormalizer that needs the locale {printable(found[1])}, which this "
            "machine lacks. Install it, as with locale-gen, or export with locale='C.UTF-8'."
        )
    if isinstance(error, UnicodeDecodeError) and "ONNXRuntimeError" not in message:
        return name_is_not_text(error.object)
    if re.search(r"(?i)external (data|initializer)", message):
        return (
            f"has external data that cannot be used: {runtime.explain(error)}. "
            "Put whole copies of its weight files beside it."
        )
    if type(error).__name__ in ("InvalidProtobuf", "InvalidGraph") or "Load model" in message:
        return f"is not a valid model: {runtime.explain(error)}. Export it again."
    return None


def _missing_kernel(source: ModelSource, op_type: str, node_name: str) -> str | None:
    """The runtime knows the operator, so it is the dtypes that it has no kernel for."""
    from ortkit.model.reading import operand_dtypes  # imports onnx

    if not (dtypes := operand_dtypes(source, op_type, node_name)):
        return None
    node = printable(f"{op_type} node {node_name!r}" if node_name else f"{op_type} node")
    return (
        f"has a {node} on {' and '.join(dtypes)}, and ONNX Runtime could not find an "
        "implementation of it. Cast its inputs to a dtype that it has one for, usually float32 or "
        "int64, or give an Operator with a kernel."
    )
