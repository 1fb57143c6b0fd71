"""Applies a JSON Patch."""

import jsonpatch
import orjson

from webhook.common.json import Json


def patched(obj: Json, patch: list[Json]) -> Json:
    if not patch:
        return obj
    # Through JSON, as it goes to the API server; the result then shares nothing with the policy.
    result: Json = jsonpatch.apply_patch(obj, orjson.loads(orjson.dumps(patch)))
    return result
