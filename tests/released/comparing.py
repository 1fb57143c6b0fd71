"""What must be found again in today's output, which may have more."""

from prometheus_client.parser import text_string_to_metric_families


def json_keys(value, path=""):
    """Returns the path of every key, and the type of every value that is not null."""
    found = set() if value is None else {f"{path} is {type(value).__name__}"}
    if isinstance(value, dict):
        for key, child in value.items():
            found |= {f"{path}.{key}"} | json_keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            found |= json_keys(item, f"{path}[]")
    return found


def metric_names(usher):
    """Returns the name and type of each of Usher's metrics, and each sample's name with its label names."""
    found = set()
    for family in text_string_to_metric_families(usher.get("/metrics").text):
        if family.name.startswith("usher_"):
            found.add((family.name, family.type))
            found |= {(sample.name, *sorted(sample.labels)) for sample in family.samples}
    return found
