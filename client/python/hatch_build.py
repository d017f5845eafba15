"""Compiles proto/fanfold/v1 into the descriptor set that the package loads.

Unlike generated code, a descriptor set loads in any version of protobuf.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

DESCRIPTORS = "src/fanfold/protocol.binpb"


class CompileProtocol(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"].append(DESCRIPTORS)
        package = Path(self.root).resolve()
        if (package / "PKG-INFO").exists():
            return  # A source distribution, which was made with its descriptor set.
        protos = package.parent.parent / "proto"
        sources = sorted(str(p.relative_to(protos)) for p in protos.glob("fanfold/v1/*.proto"))
        if not sources:
            raise FileNotFoundError(f"{protos} is missing: build from a whole checkout of Fanfold")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
        output = f"--descriptor_set_out={package / DESCRIPTORS}"
        subprocess.run([*protoc, output, *sources], cwd=protos, check=True)
