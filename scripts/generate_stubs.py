"""Writes the typed Python stubs for protos/. Usage: generate_stubs.py [OUTPUT_ROOT]"""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[1]


def generate(output_root: Path) -> int:
    plugins = Path(sys.executable).parent
    return int(
        protoc.main(
            [
                "protoc",
                f"--proto_path={ROOT / 'protos'}",
                f"--plugin=protoc-gen-mypy={plugins / 'protoc-gen-mypy'}",
                f"--plugin=protoc-gen-mypy_grpc={plugins / 'protoc-gen-mypy_grpc'}",
                f"--python_out={output_root}",
                f"--grpc_python_out={output_root}",
                f"--mypy_out=quiet:{output_root}",
                f"--mypy_grpc_out=quiet:{output_root}",
                *sorted(str(path) for path in (ROOT / "protos").rglob("*.proto")),
            ]
        )
    )


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT))
