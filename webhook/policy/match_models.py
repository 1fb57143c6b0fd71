"""Matchers as they are written. `match_fields.py` says what each key reads from a pod."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from webhook.policy import values
from webhook.policy.pod_models import LabelSelector, Selective


class TeamMatcher(Selective):
    pod_selector: LabelSelector | None = Field(None, description="Matches the pod's labels.")
    service_accounts: list[values.NameGlob] | None = Field(None, description="Globs of the service account.")
    owner_kinds: list[values.OwnerKind] | None = Field(
        None,
        description="Kinds of the pod's controller. Deployment and Rollout cover their ReplicaSets; "
        "None is a bare pod.",
    )
    images: list[values.Glob] | None = Field(
        None, description="Globs of the image of any container, init containers included, as it is written."
    )
    requests: list[values.LabelKey] | None = Field(
        None, description="Resources of which the pod or a container requests or limits more than 0."
    )


class Matcher(TeamMatcher):
    namespaces: list[values.NameGlob] | None = Field(None, description="Globs of the pod's namespace.")
    namespace_selector: LabelSelector | None = Field(None, description="Matches the namespace's labels.")


Matchers = Annotated[
    list[Matcher],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=Matcher | list[Matcher],
    ),
]
