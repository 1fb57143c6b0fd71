"""Writes policy-reference.md from the models that read a policy and a test file."""

import json
from pathlib import Path

from webhook.policy.schema import FORMATS

PAGE = Path(__file__).parents[1] / "docs" / "policy-reference.md"
INTRODUCTION = """\
# Reference

Every key of a [policy](policy.md), and of a file for [`usher test`](commands.md#test).
`make generate` writes this page from the models.
"""
_SCALARS = {"string": "text", "integer": "number", "boolean": "true or false", "object": "object"}


def kind_of(schema, met):
    """Appends the models that it names to `met`."""
    if name := schema.get("$ref"):
        met += [] if name in met else [name]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return ", or ".join(kind_of(each, met) for each in schema["anyOf"] if each.get("type") != "null")
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{each}`" for each in choices)
    if schema["type"] == "array":
        return f"list of {kind_of(schema['items'], met)}"
    if isinstance(entry := schema.get("additionalProperties"), dict):
        return f"map of {kind_of(entry, met)}"
    return _SCALARS[schema["type"]]


def sections(model):
    root = model.model_json_schema(ref_template="{model}")
    schemas, met = root["$defs"] | {root["title"]: root}, [root["title"]]
    for name in met:  # It grows on the way.
        yield f"\n## {name}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n"
        for key, field in schemas[name]["properties"].items():
            default = field.get("default")
            shown = "" if default in (None, "", [], {}) else "`" + json.dumps(default).strip('"') + "`"
            shown = "required" if key in schemas[name].get("required", ()) else shown
            yield f"| `{key}` | {kind_of(field, met)} | {shown} | {field['description']} |\n"


def generated():
    return {PAGE: "".join([INTRODUCTION, *sections(FORMATS["policy"]), *sections(FORMATS["test"])])}
