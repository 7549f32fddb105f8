"""Lists what a source tree offers besides Python names. Each function gives a set of strings."""

import ast
import json
import re
import tempfile
from pathlib import Path

import yaml
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.compatibility.python_api import PACKAGES
from tests.compatibility.release import python

_PRINT_EVERY_HELP = r"""
import contextlib, io, json, re
from baton_cli.main import main

def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return out.getvalue()

commands = re.findall(r"^  (\w+)", help_of().partition("Commands:")[2], re.M)
print(json.dumps({"baton": help_of()} | {f"baton {name}": help_of(name) for name in commands}))
"""
_OPTION = re.compile(r"^  (-\S+(?:(?:, | / )-\S+)*)(?: (\S+\|\S+))?", re.M)
_WIRE_NAME = re.compile(
    r"/(v1/(?!traces).+|healthz?|readyz|metrics)"  # routes
    r"|baton_(?!cli)\w+"  # metrics
    r"|(baton|worker|gen_ai)\.(?!v1\.|gateway\.)[a-z_.]+"  # spans, and their attributes and events
)


def flags(tree: Path) -> set[str]:
    """Each command, each of its flags, and each choice of a flag, as `--help` gives them."""
    found = set()
    for command, text in json.loads(python(tree, "-c", _PRINT_EVERY_HELP)).items():
        found.add(command)
        for spellings, choices in _OPTION.findall(text):
            for flag in re.split(", | / ", spellings):
                found.add(f"{command} {flag}")
                found.update(f"{command} {flag} {c}" for c in choices.split("|") if c)
    return found


def wire_names(tree: Path) -> set[str]:
    """Routes, metrics and spans that the source spells out, even those that few runs produce."""
    return {
        re.sub(r"\{.*?\}", "{}", node.value)
        for package in PACKAGES
        for path in (tree / package).rglob("*.py")
        if "_pb2" not in path.name
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and _WIRE_NAME.fullmatch(node.value)
    }


def chart_values(tree: Path) -> set[str]:
    """The keys that have a default, and those that the schema allows."""
    chart = tree / "deploy/helm/baton"
    schema = json.loads((chart / "values.schema.json").read_text())

    def defaults(values, path):
        for key, value in values.items() if isinstance(values, dict) else ():
            yield f"{path}.{key}"
            yield from defaults(value, f"{path}.{key}")

    def allowed(rule, path):
        if not isinstance(rule, dict):
            return
        if "$ref" in rule:
            _, section, name = rule["$ref"].split("/")
            yield from allowed(schema[section][name], path)
        yield from (f"{path}={choice}" for choice in rule.get("enum", ()))
        for part in rule.get("allOf", ()):
            yield from allowed(part, path)
        others = {key: rule[key] for key in ("additionalProperties", "items") if rule.get(key)}
        for key, part in (rule.get("properties", {}) | others).items():
            yield f"{path}.{key}"
            yield from allowed(part, f"{path}.{key}")

    values = yaml.safe_load((chart / "values.yaml").read_text())
    return {*defaults(values, "default "), *allowed(schema, "schema ")}


def proto_fields(tree: Path) -> set[str]:
    """Each field, enum value and method, with its number and its type."""
    with tempfile.NamedTemporaryFile() as output:
        sources = map(str, (tree / "protos").rglob("*.proto"))
        options = [f"-I{tree / 'protos'}", f"--descriptor_set_out={output.name}"]
        # Once protoc's library is loaded in a process, importing nixl crashes it.
        python(tree, "-m", "grpc_tools.protoc", *options, *sources)
        files = FileDescriptorSet.FromString(output.read()).file
    return {line for file in files for line in _declarations(file, file.name)}


def _declarations(parent, path):
    kinds = ("message_type", "nested_type", "field", "enum_type", "value", "service", "method")
    traits = ("number", "label", "type", "type_name", "proto3_optional")
    traits += ("input_type", "output_type", "client_streaming", "server_streaming")
    for kind in kinds:
        for child in getattr(parent, kind, ()):
            shape = [f"{f.name}={value}" for f, value in child.ListFields() if f.name in traits]
            yield " ".join([f"{path}:{child.name}", *shape])
            yield from _declarations(child, f"{path}:{child.name}")
