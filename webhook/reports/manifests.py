"""Manifests as kubectl reads them: YAML 1.1 or JSON, several documents, or a List."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
import yaml

from webhook.policy import teams
from webhook.policy.documents import MAX_DEPTH, Map, Plain, Seq, decode, parse
from webhook.policy.mistakes import InvalidError, Mistake
from webhook.reports.escapes import OBEYED, escaped
from webhook.scheduling.names import Json
from webhook.scheduling.shape import OTHER, SHAPES, Shape, wrong_type
from webhook.scheduling.text import quoted
from webhook.scheduling.workloads import TEMPLATE_PATHS, builtin_kind, template_of

_BOOLEANS = {
    spelling: meaning
    for meaning, words in ((True, ("y", "yes", "on", "true")), (False, ("n", "no", "off", "false")))
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO]?[0-7]{1,22}|0[bB][01]{1,64}|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_KINDS = {kind.lower(): kind for kind in (*SHAPES, teams.KIND)}
_TEXT_FIELDS = ("name", "key", "value", "values", "nodeSelector", "matchLabels", "excludeHosts")
_SPACE = re.compile(r"\s*")


class Manifest(NamedTuple):
    object: Json
    source: str
    line: int | None
    written: Json  # with lines and spellings, if it was YAML


def read_manifests(data: bytes, source: str) -> list[Manifest]:
    """Raises InvalidError."""
    text = decode(data, source)
    documents: list[tuple[Any, int | None]] | None = _json_documents(text)
    if documents is None:
        parsed = parse(text, source)
        for each in parsed:  # Charts do repeat labels, and the last wins; in rules it would hide a mistake.
            if each.repeated_keys and isinstance(each.value, dict) and is_team_policy(each.value):
                raise InvalidError(source, each.repeated_keys)
        documents = [(each.value, each.line) for each in parsed]
    return [each for value, line in documents for each in manifests_in(value, source, line)]


def _json_documents(text: str) -> list[tuple[Any, int | None]] | None:
    """JSON is YAML too, but for surrogate escapes and for one document straight after another."""
    documents: list[tuple[Any, int | None]] = []
    start, decoder = 0, json.JSONDecoder()
    try:
        while (start := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            end = decoder.raw_decode(text, start)[1]
            documents.append((orjson.loads(text[start:end]), None))
            start = end
    except (ValueError, RecursionError):
        return None
    return documents


def manifests_in(value: Any, source: str, line: int | None, depth: int = 0) -> Iterator[Manifest]:
    """One parsed document as objects whose fields have the types that Usher expects."""
    is_list = isinstance(value, dict) and str(value.get("kind")).endswith("List") and "items" in value
    if (is_list or isinstance(value, list)) and depth < 2:
        items = (value["items"] or []) if is_list else value
        if not isinstance(items, list):
            raise InvalidError(source, [Mistake(line, "items", "must be a list")])
        for index, item in enumerate(items):
            if is_list and isinstance(item, dict) and value["kind"] != "List":  # as an API server lists them
                item.setdefault("kind", value["kind"].removesuffix("List"))
                item.setdefault("apiVersion", value.get("apiVersion"))
            yield from manifests_in(
                item, source, items.lines[index] if isinstance(items, Seq) else line, depth + 1
            )
        return
    if not isinstance(value, dict) or not isinstance(value.get("kind"), str):
        raise InvalidError(source, [Mistake(line, "", "this is not a Kubernetes object: it has no kind")])
    if meant := _meant_kind(value):
        message = f'{quoted(value["kind"])} is not a kind; did you mean "{meant}"?'
        raise InvalidError(source, [Mistake(line, "kind", message)])
    kind = builtin_kind(value) or ""
    try:
        obj = _resolved(value, SHAPES.get(kind, OTHER), 0)
    except RecursionError:
        raise InvalidError(
            source, [Mistake(line, "", f"it is nested more than {MAX_DEPTH} levels deep")]
        ) from None
    if problem := wrong_type(obj, SHAPES.get(kind, OTHER)) or _lack(kind, obj):
        raise InvalidError(source, [Mistake(line, "", f"{value['kind']}: {problem}")])
    if is_team_policy(obj) and (path := next(_unquoted(obj.get("spec"), "spec"), None)):
        raise InvalidError(source, [Mistake(line, path, "Kubernetes does not read this as text; quote it")])
    yield Manifest(obj, source, line, value if isinstance(value, Map) else obj)


def _meant_kind(obj: Json) -> str | None:
    """Unknown kinds pass through, so `kind: pod` would be passed over without a word."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", obj["kind"]))).lower()
    meant = _KINDS.get(letters)
    if meant is None or meant == obj["kind"]:
        return None
    mended = {**obj, "kind": meant}
    return meant if builtin_kind(mended) or is_team_policy(mended) else None


def _unquoted(value: Any, path: str, is_text: bool = False) -> Iterator[str]:
    """kubectl reads a PlacementPolicy before Usher does, and the CRD's schema then refuses `true` or `7`."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _unquoted(each, f"{path}.{key}", is_text or key in _TEXT_FIELDS)
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _unquoted(each, f"{path}[{index}]", is_text)
    elif is_text and isinstance(value, int | float):
        yield path


def _lack(kind: str, obj: Json) -> str | None:
    if kind == "Pod" and not obj.get("spec"):
        return "it has no spec"
    if kind in TEMPLATE_PATHS and not template_of(kind, obj).get("spec"):
        return f"it has no {'.'.join(TEMPLATE_PATHS[kind])}.spec"
    needs_name = kind in ("Namespace", "Node") or is_team_policy(obj)
    return "it has no metadata.name" if needs_name and not (obj.get("metadata") or {}).get("name") else None


def is_team_policy(obj: Json) -> bool:
    return obj.get("kind") == teams.KIND and str(obj.get("apiVersion")).startswith(f"{teams.GROUP}/")


def _resolved(value: Any, shape: Shape, depth: int) -> Any:
    """Plain data. Where Kubernetes wants text, `true` and `007` keep their spelling."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        fields = shape if isinstance(shape, dict) else {}
        return {
            key: _resolved(each, fields.get(key, fields.get(str)), depth + 1) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_resolved(each, shape[0] if isinstance(shape, list) else None, depth + 1) for each in value]
    if isinstance(value, Plain) and shape is not str:
        return _meaning(value)
    return str(value) if isinstance(value, str) else value


def _meaning(plain: str) -> object:
    if plain in _BOOLEANS:
        return _BOOLEANS[plain]
    digits = plain.replace("_", "") if plain[:1] != "_" else plain
    if _INTEGER.fullmatch(digits):
        number = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        return number if -(2**63) <= number < 2**64 else float(number)
    if _FLOAT.fullmatch(digits) and abs(float(digits)) != float("inf"):
        return float(digits)
    return str(plain)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # PyYAML would leave `y` and `1e3` bare, and kubectl reads those as a boolean and a number.
        needs_quotes = not isinstance(_meaning(text), str) or OBEYED.search(text)
        style = '"' if needs_quotes else "|" if "\n" in text else None
        node: yaml.Node = self.represent_scalar("tag:yaml.org,2002:str", text, style)
        return node


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(obj: Json) -> str:
    return escaped(yaml.dump(obj, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30))
