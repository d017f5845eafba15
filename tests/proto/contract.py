"""Usage: python tests/proto/contract.py

Adds what is new in proto/ to contract.txt, which lists what released clients rely on. Each line is
one promise, so a change to the protocol breaks a client exactly if a line stops being true.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

PROTOS = Path(__file__).resolve().parents[2] / "proto"
BASELINE = Path(__file__).with_name("contract.txt")


def promises(root):
    """The contract of the .proto files under `root`."""
    sources = sorted(str(path.relative_to(root)) for path in root.rglob("*.proto"))
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_out={output.name}"]
        subprocess.run([*protoc, "--proto_path=.", *sources], cwd=root, check=True)
        files = FileDescriptorSet.FromString(output.read()).file
    return [line for file in files for line in _file(file)]


def broken(baseline, current):
    return [line for line in baseline if line not in current]


def _file(file):
    yield f"file {file.name}: {file.syntax or 'proto2'}, package {file.package}"
    for service in file.service:
        for method in service.method:
            request = "stream " * method.client_streaming + method.input_type[1:]
            response = "stream " * method.server_streaming + method.output_type[1:]
            yield f"rpc {file.package}.{service.name}/{method.name}({request}) returns ({response})"
    yield from _types(file.name, file.package, file.message_type, file.enum_type)


# Names and files count too: JSON, grpcurl and generated code use them.
def _types(path, scope, messages, enums):
    for enum in enums:
        yield f"enum {scope}.{enum.name} in {path}"
        for value in enum.value:
            yield f"value {scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"{'map entry' if message.options.map_entry else 'message'} {name} in {path}"
        for field in message.field:
            yield f"field {name}.{field.name} = {field.number}: {_field(field, message)}"
        yield from _types(path, name, message.nested_type, message.enum_type)


def _field(field, message):
    words = field.type_name[1:] or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == Field.LABEL_REPEATED:
        words = f"repeated {words}"
    elif field.proto3_optional:
        words = f"optional {words}"
    elif field.HasField("oneof_index"):
        words += f", one of {message.oneof_decl[field.oneof_index].name}"
    if field.options.HasField("packed") and not field.options.packed:
        words += ", not packed"
    return words if field.json_name == field.name else f"{words}, JSON {field.json_name}"


if __name__ == "__main__":
    current = promises(PROTOS)
    if lost := broken(BASELINE.read_text().splitlines(), current):
        sys.exit("\n".join(["proto/ no longer keeps these promises:", *lost]))
    BASELINE.write_text("".join(f"{line}\n" for line in current))
